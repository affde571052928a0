"""`Server`: answers requests from an export, and takes deltas meanwhile."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jembed._core._arguments import check_choice
from jembed._kernels._implementations import platform_of
from jembed._serving import _programs
from jembed._serving._page_checks import PageChecks
from jembed._serving._request_sizes import Requests, Sizes
from jembed._serving._served_rows import Commit, Scratch
from jembed._serving._stacks import open_stack
from jembed._serving._versions import Version, after_delta, first_version
from jembed._system._forks import keep_from_children
from jembed._system._interrupts import uninterrupted
from jembed._system._paths import PathLike, as_folder, as_path, is_remote
from jembed._tables._placement import Placement
from jembed.storage import _exports
from jembed.storage._row_file import MappedRowFile, RowFile
from jembed.storage.checkpoints._checkpoints import read_manifest
from jembed.storage.checkpoints._manifest import CheckpointError

MOST_CHECKED_AT_ONCE = 64 << 20
"""A mapped file of up to so many bytes is checked before the server starts."""
_MOST_PROGRAMS = 256
_FIRST_TURN_SECONDS, _POLL_SECONDS = 0.005, 0.0001
_REPORTED = re.compile(r"\b(IndexError|ValueError): (.*)")


class Server:
    """Runs what `jembed.export` has saved, without the model's code, on the device's own kernels.

    Call it with the exported function's inputs, from any number of threads. Requests are padded to
    a few sizes, and the first of each size is compiled for. Each answer comes from one version of
    the whole model, even while a delta is applied.

    Args:
        path: The export's folder, or an `etils.epath.Path` in an object store.
        memory: Where the rows are. By default they are read into the device's memory. "mapped"
            leaves them in the export's file, so that they may be larger than memory and processes
            share one copy; that needs a CPU and a local folder. With "pinned_host", a GPU reads
            them in the host's memory.
        device: A `jax.Device`, or a platform such as "cpu". Defaults to JAX's default device.
        scratch: With "mapped", a folder for the rows that deltas have changed, once those take 256
            MiB. Defaults to the export's folder, or to the temporary one if that is read-only.

    Raises:
        FileNotFoundError: If no export to `path` has finished.
        CheckpointError: If the export is damaged, or is from a later release.
        ValueError: If the export or the `memory` cannot run on that device.

    Examples:
        >>> import tempfile
        >>> import jembed, numpy as np
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> model = jembed.EmbeddingBag(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
        >>> example = jembed.Bags.from_lists([[0], [1, 2]])
        >>> jembed.export(folder.name, lambda model, bags: model(bags), model, example)
        >>> server = jembed.Server(folder.name)
        >>> server([[0, 1], [], [2]]).tolist()
        [[4.0, 6.0], [0.0, 0.0], [5.0, 6.0]]
        >>> folder.cleanup()
    """

    def __init__(
        self,
        path: PathLike,
        memory: Literal["mapped", "pinned_host"] | None = None,
        *,
        device: Any = None,
        scratch: PathLike | None = None,
    ) -> None:
        check_choice("memory", memory, (None, "mapped", "pinned_host"))
        self._path, self._memory = as_folder(path), memory
        manifest = read_manifest(self._path, "export")
        folder, program = self._path / manifest.folder_name, manifest.program
        self._requests, self._x64 = Requests(program), program["x64"]
        with self._settings():
            self._device = Placement(device=device).resolve().device
        self._is_on_cpu = self._device.platform == "cpu"
        self._module = self._choose(_exports.read_programs(folder, manifest), program)
        entries, file = program["stacks"], RowFile(folder, manifest)
        self._mapped = MappedRowFile(file) if memory == "mapped" else None
        self._page_checks = None if self._mapped is None else PageChecks(self._mapped, entries)
        folders: list = [self._path, None] if scratch is None else [as_path(scratch)]
        place, specs = (
            Scratch(folders, len(entries)),
            {n: t.spec for n, t in manifest.tables.items()},
        )
        if scratch is not None:
            place.new_file().close()
        with self._settings():
            stacks = [
                open_stack(
                    entry, specs, self._mapped or file, self._device, scratch=place,
                    # XLA's own operations would copy a pinned table in each call.
                    is_pinned=memory == "pinned_host" and entry["use"] != "array",
                )
                for entry in entries
            ]  # fmt: skip
            self._version = first_version(folder, manifest, stacks, self._device)
        self._gate, self._changing, self._compiling = (threading.Lock() for _ in range(3))
        self._reading: set[int] = set()
        """The threads whose requests are under way."""
        self._refusal: str | None = None
        keep_from_children(self)
        if self._mapped is not None and self._mapped.size <= MOST_CHECKED_AT_ONCE:
            self.verify()
        elif self._mapped is not None:
            arguments = weakref.ref(self), self._mapped
            threading.Thread(target=_check_file, args=arguments, name="jembed-check").start()

    def _choose(self, modules: Mapping[str, bytes], program: Mapping[str, Any]) -> bytes:
        platform = platform_of(self._device)
        if self._memory == "mapped" and platform != "cpu":
            raise ValueError(
                f'{self._device} cannot read a mapped file. Pass device="cpu", or'
                ' memory="pinned_host" to keep the rows in the memory of the host.'
            )
        if self._memory == "mapped" and is_remote(self._path):
            raise ValueError(f"{self._path} cannot be mapped. Copy it to a local folder.")
        if self._memory == "pinned_host" and platform != "cpu":
            Placement(device=self._device, implementation="pallas").resolve()
        if platform not in modules:
            cause = program["left_out"].get(platform, "Export it there, or with platforms=.")
            raise ValueError(f"{self._path} runs on {list(modules)}, not on {platform!r}. {cause}")
        return modules[platform]

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        # Before jax 0.12, what is compiled under set_mesh(None) is compiled again without it.
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        with (
            jax.set_mesh(None) if has_mesh else contextlib.nullcontext(),
            jax.enable_x64(self._x64),
        ):
            yield

    def __call__(self, *inputs: Any) -> Any:
        """Answers one request.

        Args:
            *inputs: As in the export's example, with any number of rows, bags and ids. Lists stand
                for arrays, `Bags` and `Keys`, and strings are hashed as `Keys.from_strings` does.

        Returns:
            The function's results, as read-only NumPy arrays. Keys are int64, and a class of the
            model's own is a dict of its fields.

        Raises:
            TypeError: If the inputs do not have the example's structure or kinds of numbers.
            ValueError: If they have other shapes, or an offset is bad.
            IndexError: For a bad id, if its table has `out_of_range="error"`.
            CheckpointError: If a mapped file is damaged.

        Examples:
            >>> import tempfile
            >>> import jembed
            >>> from flax import nnx
            >>> folder, model = tempfile.TemporaryDirectory(), jembed.Embed(3, 2, rngs=nnx.Rngs(0))
            >>> jembed.export(folder.name, lambda model, ids: model(ids), model, [0, 1])
            >>> jembed.Server(folder.name)([2, 0, 2]).shape
            (3, 2)
            >>> folder.cleanup()
        """
        return self.versioned(*inputs)[1]

    def versioned(self, *inputs: Any) -> tuple[int, Any]:
        """Answers one request, and says from which version.

        Args:
            *inputs: As for a call of the server.

        Returns:
            The `version` that gave the answer, and the answer.

        Examples:
            >>> import tempfile
            >>> import jembed
            >>> from flax import nnx
            >>> folder, model = tempfile.TemporaryDirectory(), jembed.Embed(3, 2, rngs=nnx.Rngs(0))
            >>> jembed.export(folder.name, lambda model, ids: model(ids), model, [0, 1])
            >>> version, rows = jembed.Server(folder.name).versioned([2])
            >>> version, rows.shape
            (0, (1, 2))
            >>> folder.cleanup()
        """
        plan, words = self._requests.pack(inputs)
        mapped, me = self._mapped, threading.get_ident()
        if mapped is not None:
            mapped.raise_if_damaged()  # To read past the end of a cut file would end the process.
        try:
            while True:
                with self._gate:
                    version = self._version
                    if (program := version.programs.get(plan.padded)) is not None:
                        self._reading.add(me)
                        break
                self._compile(version, plan.padded)
            if jax.enable_x64.value == self._x64:
                results = program(words, *version.arrays)
            else:
                with self._settings():
                    results = program(words, *version.arrays)
            results = [*map(np.asarray, results)] if self._is_on_cpu else jax.device_get(results)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # as jit's two paths raise it
            self._check_is_usable()
            if not jax.sharding.get_abstract_mesh().empty:  # To ask first would cost every call.
                with self._settings():
                    return self.versioned(*inputs)
            if (found := _REPORTED.search(str(error))) is None:
                raise
            raise (IndexError if found[1] == "IndexError" else ValueError)(found[2]) from None
        finally:
            self._reading.discard(me)
        if mapped is not None:
            mapped.raise_if_damaged()
        return version.number, self._requests.build(map(operator.getitem, results, plan.cuts))

    def _compile(self, version: Version, padded: Sizes) -> None:
        self._check_is_usable()
        run = None
        if (checks := self._page_checks) is not None and not version.is_checked:
            checks.check_what_is_read_whole()
            run = functools.partial(checks.run, version.stack_types)
        with self._compiling, self._settings():
            if padded in version.programs:
                return
            program = _programs.compiled(
                self._module, self._requests, padded, version.types, self._device, run=run
            )
            if len(version.programs) >= _MOST_PROGRAMS:
                del version.programs[next(iter(version.programs))]
            version.programs[padded] = program

    def apply_delta(self, path: PathLike) -> Any:
        """Moves on to the next version, while other threads' requests go on.

        Requests wait only while the rows that exist already are overwritten. If a table grows, the
        programs for it are compiled beforehand.

        Args:
            path: The folder of a delta that follows the save which the server is at. The last one
                may be applied again, so a retry is safe.

        Returns:
            The delta's `extra`.

        Raises:
            FileNotFoundError: If no save to `path` has finished.
            CheckpointError: If the delta is damaged, out of order or for another model. The server
                then goes on as it was.

        Examples:
            >>> import tempfile
            >>> import jembed
            >>> from flax import nnx
            >>> folder, model = tempfile.TemporaryDirectory(), jembed.Embed(3, 2, rngs=nnx.Rngs(0))
            >>> base, export, delta = (f"{folder.name}/{n}" for n in ("base", "export", "delta"))
            >>> checkpoint = jembed.save(base, model)
            >>> jembed.export(export, lambda model, ids: model(ids), model, [0, 1])
            >>> server = jembed.Server(export)
            >>> model.write([0], [[9.0, 9.0]])
            >>> saved = jembed.save_delta(delta, model, since=base, extra={"hour": 1})
            >>> server.apply_delta(delta), server.version, server([0]).tolist()
            ({'hour': 1}, 1, [[9.0, 9.0]])
            >>> folder.cleanup()
        """
        self._check_is_usable()
        if self._page_checks is not None and not self._version.is_checked:
            self._page_checks.check_indices()
        with self._changing, self._settings():
            new, commits = after_delta(self._version, as_folder(path))
            self._switch_to(new, commits)
        return new.extra

    def _switch_to(self, new: Version, commits: Sequence[Commit]) -> None:
        old = self._version
        if new.types == old.types and new.is_checked == old.is_checked:
            new = dataclasses.replace(new, programs=old.programs)
        for padded in set(old.programs) - set(new.programs):
            self._compile(new, padded)
        with self._without_requests(), uninterrupted(may_hang=True):
            try:
                for commit in commits:
                    commit()
                self._version = new.committed()
            except BaseException as error:
                self._refuse(f"a delta failed halfway ({error!r}). Make a new Server.")
                raise

    @contextlib.contextmanager
    def _without_requests(self) -> Iterator[None]:
        """In turns, so that short requests do not wait long for a long one."""
        for turn in itertools.count():
            with self._gate:
                end = time.monotonic() + (patience := _FIRST_TURN_SECONDS * 1.5**turn)
                while self._reading and time.monotonic() < end:
                    time.sleep(_POLL_SECONDS)
                if not self._reading:
                    yield
                    return
            time.sleep(patience)

    def verify(self) -> None:
        """Waits until all the rows of a mapped export have been checked.

        Until then each request checks the pages that it reads, which makes it slower. Rows that are
        not mapped were checked as they were read.

        Raises:
            CheckpointError: If the file is damaged. All requests are then refused.

        Examples:
            >>> import tempfile
            >>> import jembed
            >>> from flax import nnx
            >>> folder, model = tempfile.TemporaryDirectory(), jembed.Embed(3, 2, rngs=nnx.Rngs(0))
            >>> jembed.export(folder.name, lambda model, ids: model(ids), model, [0, 1])
            >>> server = jembed.Server(folder.name, memory="mapped", device="cpu")
            >>> server.verify()
            >>> server([2]).shape
            (1, 2)
            >>> folder.cleanup()
        """
        self._check_is_usable()
        if self._mapped is not None:
            for _ in self._mapped.checks_of(0, self._mapped.size):
                pass
            with self._changing:
                if not self._version.is_checked:
                    checked = dataclasses.replace(self._version, is_checked=True, programs={})
                    self._switch_to(checked, ())

    @property
    def version(self) -> int:
        """How many deltas the server has applied.

        Examples:
            >>> import tempfile
            >>> import jembed
            >>> from flax import nnx
            >>> folder, model = tempfile.TemporaryDirectory(), jembed.Embed(3, 2, rngs=nnx.Rngs(0))
            >>> jembed.export(folder.name, lambda model, ids: model(ids), model, [0, 1])
            >>> jembed.Server(folder.name).version
            0
            >>> folder.cleanup()
        """
        return self._version.number

    @property
    def extra(self) -> Any:
        """The `extra` of the last delta, or else of the export.

        Examples:
            >>> import tempfile
            >>> import jembed
            >>> from flax import nnx
            >>> folder, model = tempfile.TemporaryDirectory(), jembed.Embed(3, 2, rngs=nnx.Rngs(0))
            >>> jembed.export(folder.name, lambda model, ids: model(ids), model, [0], extra="May")
            >>> jembed.Server(folder.name).extra
            'May'
            >>> folder.cleanup()
        """
        return self._version.extra

    def _refuse(self, cause: str) -> None:
        """Without programs, each request comes to `_check_is_usable`."""
        self._refusal = cause
        self._version = dataclasses.replace(self._version, programs={})

    def _check_is_usable(self) -> None:
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        if self._mapped is not None:
            self._mapped.raise_if_damaged()

    def leave_to_parent(self) -> None:
        self._gate = threading.Lock()
        self._refuse(
            "this Server was made before its process was forked, and JAX does not survive a fork."
            ' Make it in each worker; with memory="mapped" they share the rows.'
        )

    def __reduce__(self) -> Any:
        raise TypeError("a Server cannot be pickled or copied. Make another from its folder.")

    def __repr__(self) -> str:
        return (
            f"Server({str(self._path)!r}, memory={self._memory!r}, device={self._device},"
            f" version={self.version})"
        )


def _check_file(server: Callable[[], Server | None], file: MappedRowFile) -> None:
    """It stops with its server, or with the program. Requests raise what it finds."""
    with contextlib.suppress(CheckpointError):
        for _ in file.checks_of(0, file.size):
            if server() is None or not threading.main_thread().is_alive():
                return
        if (alive := server()) is not None:
            alive.verify()
