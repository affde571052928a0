"""`export`: one folder with a function of a model, and all that model's arrays."""

import contextlib
import functools
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx

from jembed._blocks import _precision
from jembed._blocks._digests import Tally
from jembed._blocks._stored_tables import StoredStack
from jembed._blocks._table_rows import ROWS, TableRows
from jembed._core._arguments import check_choice
from jembed._core._kernel_types import MAX_ROWS
from jembed._kernels._implementations import platform_of
from jembed._kinds._frozen import capacity_for
from jembed._serving import _analysis, _examples, _programs, _tracing
from jembed._serving._linking import SizeError
from jembed._serving._request_sizes import (
    Requests,
    Sizes,
    capacities_in,
    shares_of,
    symbols_in,
    words_of,
)
from jembed._serving._served_rows import Scratch
from jembed._serving._signature import arrays_in, describe
from jembed._serving._stacks import open_stack
from jembed._serving._tracing import Traced
from jembed._serving._versions import is_random_key, without_key_type
from jembed._system._paths import PathLike, as_folder, is_remote
from jembed._tables._key_index import index_of
from jembed.storage import _exports, _origins, _progress
from jembed.storage._inventory import take_inventory
from jembed.storage._origins import Origin
from jembed.storage._row_file import MappedRowFile, RowFile, RowWriter
from jembed.storage.checkpoints import _dense
from jembed.storage.checkpoints._manifest import Manifest, SavedTable, checked_extra
from jembed.storage.checkpoints._saving import Piece, Saving

_MADE_UP_SIZES = 3, 100, 3000
"""The first that the symbols' constraints allow is used."""


def export(
    path: PathLike,
    function: Callable[..., Any],
    served: Any,
    *inputs: Any,
    dtype: Any = None,
    pad: bool | Literal["capacity"] = True,
    platforms: Sequence[str] | None = None,
    extra: Any = None,
) -> None:
    """Saves `function(served, *inputs)` with the model's arrays, for `jembed.Server` to run.

    The function gets the model as `for_serving` would freeze it. The rows are written block by
    block, so a sharded or offloaded table need not fit in memory. The export appears whole or not
    at all, and replaces an earlier one. If the model has not changed since its last save or delta,
    the export takes the deltas that follow that.

    Args:
        path: A folder for the export alone, which is made if need be, or an `etils.epath.Path` in
            an object store.
        function: Takes the model and the inputs, and returns a pytree of arrays. It is traced.
        served: An NNX module, as it is trained or from `for_serving`. It is not changed.
        *inputs: An example of a request, as pytrees of arrays, `Bags` and `Keys`. The first axis of
            each array may vary between requests, and so may the numbers of bags and of ids. Batches
            that are equal in the example must always be. A `jax.ShapeDtypeStruct` has exactly its
            shape, which may be symbolic.
        dtype: The precision of the tables, as `for_serving` takes it.
        pad: Whether the server pads requests, so that they share a few compilations. With
            "capacity" it adds spare ids, but no rows or bags.
        platforms: Where it must run, such as "cpu", "cuda" or "tpu". By default that is here, and
            on CPUs and NVIDIA GPUs as far as the function allows.
        extra: Anything that JSON takes. It is the server's `extra`.

    Raises:
        TypeError: If `served` is not an NNX module with values, or an input is not made of arrays.
        ValueError: If padding would change an answer, a result's shape depends on the number of
            keys, or the precision cannot hold a row.
        CheckpointError: If `path` holds something other than an export.

    Examples:
        >>> import tempfile
        >>> import jembed, numpy as np
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> rows = np.array([[1.0, 0.0], [0.0, 1.0], [0.9, 0.1]])
        >>> model = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
        >>> def similar(model, ids):
        ...     return model.top_k(model(ids), 2)[1]
        >>> jembed.export(folder.name, similar, model, np.array([0, 1]), dtype="int8")
        >>> jembed.Server(folder.name)([0]).tolist()
        [[0, 2]]
        >>> folder.cleanup()
    """
    path, extra = as_folder(path), checked_extra(extra)
    check_choice("pad", pad, (True, False, "capacity"))
    if not callable(function) or not isinstance(served, nnx.Module):
        raise TypeError(
            "export takes a path, a function, an NNX module and the example inputs, but got a"
            f" {type(function).__name__} and a {type(served).__name__}."
        )
    Saving.wait_for_latest()
    if not (inventory := take_inventory(served)).tables:
        raise ValueError("the model has none of jembed's tables. Use jax.export for such a model.")
    for name, table in inventory.tables.items():
        if not table.has_values:
            raise TypeError(f"table {name!r} has no values. Export it outside jit and eval_shape.")
    origins = {name: each.origin() for name, each in _origins.standings_of(inventory).items()}
    skeleton, example = _tracing.skeleton_of(served, dtype), _examples.as_example(inputs)
    with jax.set_mesh(None):
        frozen, traced = take_inventory(skeleton), _tracing.trace(function, skeleton, example)
        program = _describe(traced, example, pad)
        modules, program["left_out"] = _modules(traced, platforms)
        entries, dense = _dense.describe(frozen.arrays, is_raw=True)
    values = {name: leaf.get() for name, leaf in frozen.arrays.items()}
    program["random_keys"] = {
        name: str(jax.random.key_impl(x)) for name, x in values.items() if is_random_key(x)
    }
    manifest = Manifest(
        "export", uuid.uuid4().hex, generation=1, arrays=entries, arrays_checksum=0,
        tables={name: SavedTable(table.spec) for name, table in frozen.tables.items()},
        has_optimizer=False, batches=None, extra=extra, follows=None, arrays_format="raw",
        passed=sorted(_origins.passed_by(inventory, origins.values())), program=program,
    )  # fmt: skip

    def write_files() -> Iterator[Piece]:
        with _staging(path / manifest.folder_name) as folder:
            program["platforms"] = _exports.write_programs(folder, modules)
            _write_rows(folder, manifest, inventory.tables, origins, skeleton, traced)
            with jax.set_mesh(None):
                _try_out(folder, manifest, modules, [*values.values()], example, traced)
        yield from ()

    least = {name: table.count_rows() for name, table in inventory.tables.items()}
    Saving(path, manifest, least).run(dense, write_files(), background=False)


def _describe(traced: Traced, example: tuple, pad: Any) -> dict[str, Any]:
    inputs, results = describe(traced.inputs, "inputs"), describe(traced.results, "the result")
    symbols, capacities = symbols_in(inputs), capacities_in(inputs)
    if set(symbols_in(results)) - set(symbols):
        raise ValueError(
            "a result has an axis as long as a virtual table, which deltas change. Return rows by"
            " key, or use top_k."
        )
    batches = [symbol for symbol in symbols if symbol not in capacities and pad is True]
    capacities = capacities if pad else set()
    for path, node in arrays_in(inputs, "inputs"):
        if any(type(n) is not int and n[1] in {*batches, *capacities} for n in node["shape"][1:]):
            _analysis.refuse_padding(f"an axis of {path} other than its first varies")
    _analysis.check_keeps_rows_apart(traced.jaxpr, batches)
    program = {"inputs": inputs, "results": results, "padded_batches": batches}
    request = _examples.as_request(example, inputs, _MADE_UP_SIZES[0])
    sizes = Requests(program | {"padded_capacities": {}}).sizes_of(request)
    shares = shares_of({symbol: sizes[symbol] for symbol in symbols if symbol in capacities})
    return program | {"padded_capacities": shares, "x64": jax.enable_x64.value}


def _modules(
    traced: Traced, asked: Sequence[str] | None
) -> tuple[dict[str, bytes], dict[str, str]]:
    """The program for each platform, and why there is none for some."""
    needed = [asked] if isinstance(asked, str) else asked or [platform_of(jax.local_devices()[0])]
    modules = {{"gpu": "cuda"}.get(name, name): b"" for name in needed}
    modules, left_out = {name: traced.module_for(name) for name in modules}, {}
    for platform in sorted({"cpu", "cuda"} - modules.keys()) if not asked else ():
        try:
            modules[platform] = traced.module_for(platform)
        except (ValueError, NotImplementedError) as error:
            left_out[platform] = f"Exporting for it failed: {str(error).partition(chr(10))[0]}"
    return modules, left_out


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """The files are tried out on a local disk. Of several processes, only the first keeps them."""
    if not is_remote(folder) and jax.process_index() == 0:
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        yield Path(temporary)
        for file in Path(temporary).iterdir() if jax.process_index() == 0 else ():
            with file.open("rb") as source, (folder / file.name).open("wb") as target:
                shutil.copyfileobj(source, target, 16 << 20)


def _write_rows(
    folder: Path,
    manifest: Manifest,
    sources: Mapping[str, TableRows],
    origins: Mapping[str, Origin | None],
    skeleton: Any,
    traced: Traced,
) -> None:
    """Also notes in the manifest where they are, and which save they are from."""
    keys: list[np.ndarray] = []

    def rows_of(name: str) -> Iterator[np.ndarray]:
        source, saved, origin = sources[name], manifest.tables[name], origins[name] or Origin()
        tally = Tally(source.spec.precision, saved.spec.precision)
        for block in counting(source.everything()):
            stored = _precision.convert(block, source.spec, saved.spec, f"table {name!r}")
            tally.add(block, stored)
            if saved.spec.num_rows is None:
                keys.append(block.ids.copy())
            if jax.process_index() == 0:
                yield stored.arrays[ROWS]
        saved.saves = sorted(origin.saves)
        saved.digests = sorted(origin.digests | {tally.source, tally.stored})

    stacks = manifest.program["stacks"] = []
    with (
        RowWriter(folder, manifest.identity) as file,
        _progress.shown("Exporting", None) as counting,
    ):
        for found, (kind, *index) in zip(_tracing.stacks_in(skeleton), traced.stacks, strict=True):
            names = [table.name for table in StoredStack(found).tables]
            keys[:] = [np.zeros(0, np.int64)]
            start = file.add(rows for name in names for rows in rows_of(name))
            entry = {"tables": names, "dtype": kind.dtype.name, "shape": kind.shape, "start": start}
            stacks.append(entry | {"use": _analysis.use_of(traced.jaxpr, kind), "index": None})
            if index:
                if (count := sum(map(len, keys))) > MAX_ROWS:
                    raise ValueError(f"table {names[0]!r} has over {MAX_ROWS:,} keys.")
                capacity = min(capacity_for(count), MAX_ROWS)
                arrays = index_of(np.concatenate(keys), np.arange(count), capacity)
                stacks[-1]["shape"] = capacity, kind.shape[1]
                stacks[-1]["index"] = {"num_keys": count, "starts": [file.add([a]) for a in arrays]}
    manifest.program["rows_size"] = file.size


def _try_out(
    folder: Path,
    manifest: Manifest,
    modules: Mapping[str, bytes],
    dense: list,
    example: tuple,
    traced: Traced,
) -> None:
    """Runs the example as a server would, with padding and without."""
    devices = {platform_of(device): device for device in jax.local_devices()[:1]}
    with contextlib.suppress(RuntimeError):  # JAX may have been told to leave the CPU out.
        devices = {"cpu": jax.local_devices(backend="cpu")[0]} | devices
    platform = next((name for name in devices if name in modules), None)
    if jax.process_index() > 0 or platform is None:
        return
    program, device, file = manifest.program, devices[platform], RowFile(folder, manifest)
    source = MappedRowFile(file) if platform == "cpu" and sys.platform != "win32" else file
    specs, scratch = {name: t.spec for name, t in manifest.tables.items()}, Scratch([None], 1)
    stacks = (
        open_stack(each, specs, source, device, scratch=scratch) for each in program["stacks"]
    )
    dense = [jax.device_put(np.asarray(without_key_type(value)), device) for value in dense]
    arrays, requests = [*(a for stack in stacks for a in stack.arrays), *dense], Requests(program)
    types = [*map(_programs.type_of, arrays)]
    paddable = {*program["padded_batches"], *program["padded_capacities"]}

    @functools.cache
    def compiled(padded: Sizes) -> Callable:
        return _programs.compiled(modules[platform], requests, padded, types, device, is_quiet=True)

    def answers(request: list[np.ndarray], sizes: dict, padded: dict) -> list[np.ndarray]:
        plan = requests.plan(sizes, padded)
        results = jax.device_get(compiled(plan.padded)(words_of(plan, request), *arrays))
        return [x[cut] for x, cut in zip(results, plan.cuts, strict=True)]

    for size in _MADE_UP_SIZES:
        request = _examples.as_request(example, program["inputs"], size)
        sizes = requests.sizes_of(request)
        if 0 in sizes.values():
            raise ValueError("an example is empty. Give each input some rows, bags and ids.")
        request = _examples.with_several_rows(request, program["inputs"], sizes, paddable)
        sizes = requests.sizes_of(request)
        try:
            compiled(requests.plan(sizes, sizes).padded)
            break
        except SizeError:
            if size == _MADE_UP_SIZES[-1]:
                raise
    if not paddable:
        answers(request, sizes, sizes)
        return
    padded = requests.padded({s: 2 * n if s in paddable else n for s, n in sizes.items()})
    paths = [path for path, _ in arrays_in(program["results"], "the result")]
    tolerance = _analysis.tolerance_for(traced.jaxpr, platform)
    for each in _examples.reorderings(request, program["inputs"], paddable):
        exact, found = answers(each, sizes, sizes), answers(each, sizes, padded)
        _analysis.check_same_answers(paths, exact, found, tolerance)
