"""Writes a checkpoint or a delta so that it appears whole or not at all.

A save fills a new folder, and then replaces the manifest, which names the folder, in one rename.
"""

import atexit
import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jembed._blocks import _processes
from jembed._blocks._table_rows import Block
from jembed._system._files import (
    FileLock,
    check_can_rename,
    check_room,
    entries_under,
    forget_listings,
    names_in,
    remove_folder,
    sync,
)
from jembed._system._forks import keep_from_children
from jembed._system._interrupts import uninterrupted
from jembed._system._paths import is_remote
from jembed.storage.checkpoints import _dense, _manifest
from jembed.storage.checkpoints._block_files import BlockWriter
from jembed.storage.checkpoints._manifest import (
    CALLED,
    FILE_NAME,
    BlockFile,
    CheckpointError,
    Manifest,
)


class Piece(NamedTuple):
    table: str
    list_name: str
    """One of `_manifest.LISTS`."""
    block: Block


class Saving:
    """One save. At most one is under way in a process, so they end in the order of the calls."""

    _latest: "Saving | None" = None

    def __init__(self, path: Path, manifest: Manifest, least_rows: Mapping[str, int]) -> None:
        self.path, self.manifest = path, manifest
        self._least_bytes = sum(
            count * field.nbytes
            for name, count in least_rows.items()
            for field in manifest.tables[name].spec.fields.values()
        )
        self._written: list[tuple[str, str, Future[BlockFile]]] = []
        self._lock = contextlib.ExitStack()
        self._error: BaseException | None = None
        self._ended = threading.Event()  # After Ctrl-C, Thread.join may return too early.
        self._process_id = os.getpid()
        self._writer: BlockWriter | None = None
        self._wait_for_arrays: Callable[[], None] = lambda: None
        self._is_first = jax.process_index() == 0
        keep_from_children(self)

    def leave_to_parent(self) -> None:
        """A forked process has none of the threads."""
        Saving._latest = None

    @classmethod
    def wait_for_latest(cls) -> None:
        """Raises the error of a save in the background that no one has waited for."""
        if cls._latest is not None:
            cls._latest.wait()

    def run(self, arrays: dict[str, Any] | Path, pieces: Iterable[Piece], background: bool) -> None:
        """When it returns, the model may change again. `arrays` may be another save's folder."""
        try:
            with _processes.all_or_none():
                self._prepare()
            with _processes.all_or_none():
                self._check_shared()
            with uninterrupted(may_hang=True):  # Orbax cannot be stopped halfway.
                self._barriers = _processes.new_barrier(), _processes.new_barrier()
                self._writer = writer = BlockWriter(self._folder, jax.process_index())
                if not isinstance(arrays, dict):
                    self._copy_arrays(arrays)
                else:
                    self._wait_for_arrays = _dense.start_saving(self._folder, self.manifest, arrays)
            for table, list_name, block in pieces:
                # After a failure the reading goes on if other processes may be waiting for it.
                if writer.has_failed and jax.process_count() == 1:
                    break
                if block.ids.size and not writer.has_failed:
                    self._written.append((table, list_name, writer.add(block)))
        except BaseException as error:
            if self._writer is None:
                self._lock.close()
                raise
            self._error, background = error, False
        with uninterrupted(may_hang=True):
            if background:
                threading.Thread(target=self._finish, name="jembed-commit").start()
                Saving._latest = self
                atexit.register(Saving.wait_for_latest)  # A failure must not go unseen.
            else:
                self._finish()
                self.wait()

    def wait(self) -> None:
        if self._process_id != os.getpid() and not self._ended.is_set():
            raise RuntimeError(
                f"the save to {self.path} was started before this process was forked, so only its"
                " parent can wait for it."
            )
        self._ended.wait()
        if Saving._latest is self:
            Saving._latest = None
            atexit.unregister(Saving.wait_for_latest)
        if self._error is not None:
            raise self._error

    @property
    def _folder(self) -> Path:
        return self.path / self.manifest.folder_name

    def _prepare(self) -> None:
        forget_listings(self.path)
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"{self.path} is a file, but a checkpoint is a folder.")
        if not (self.path / FILE_NAME).exists():
            for name in names_in(self.path):
                if not _manifest.is_ours(name):
                    raise CheckpointError(
                        f"{self.path} holds {name!r} and is not a checkpoint. Save to a new folder."
                    )
        if self._is_first and not is_remote(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.callback(_only_writer(self.path).release)
        if (self.path / FILE_NAME).exists():
            before = _manifest.read(self.path)
            if before.kind != self.manifest.kind:
                raise CheckpointError(
                    f"{self.path} holds {CALLED[before.kind]}, which"
                    f" {CALLED[self.manifest.kind]} would replace. Save to another folder."
                )
            self.manifest.generation = before.generation + 1
        if self._is_first:
            self._remove_all_but(self.manifest.generation - 1)
            check_room(self.path, self._least_bytes, f"this {self.manifest.kind}")
            self._folder.mkdir()

    def _copy_arrays(self, other: Path) -> None:
        source = other / _dense.FOLDER_NAME
        for path in [source, *entries_under(source)] if self._is_first and source.exists() else ():
            copy = self._folder.joinpath(*path.parts[len(other.parts) :])
            copy.mkdir(exist_ok=True) if path.is_dir() else copy.write_bytes(path.read_bytes())

    def _check_shared(self) -> None:
        probe = self._report_of(jax.process_index())
        try:
            probe.touch()
        except FileNotFoundError:
            raise FileNotFoundError(
                f"process {jax.process_index()} does not see {self._folder}, which process 0 has"
                " made. Save to a folder that all the processes share."
            ) from None
        check_can_rename(probe)

    def _finish(self) -> None:
        try:
            self._write_and_commit()
        finally:
            self._lock.close()
            self._ended.set()

    def _write_and_commit(self) -> None:
        """Every process passes both barriers, whatever has failed."""
        assert self._writer is not None
        is_first = self._is_first
        self._attempt(self._writer.close, always=True)
        self._attempt(self._wait_for_arrays, always=True)
        self._attempt(self._report_blocks)
        self._attempt(self._barriers[0], always=True)
        if is_first:
            self._attempt(self._commit)
            self._attempt(self._clean_up, always=True)
        self._lock.close()
        self._attempt(self._barriers[1], always=True)
        if not is_first:
            self._attempt(self._check_committed)

    def _attempt(self, step: Callable[[], None], always: bool = False) -> None:
        try:
            if always or self._error is None:
                step()
        except BaseException as error:
            if self._error is None:
                error.add_note(f"This happened while jembed saved to {self.path}.")
                self._error = error

    def _report_blocks(self) -> None:
        files = [(table, list_name, file.result()) for table, list_name, file in self._written]
        for *_, file in files:
            sync(self._folder / file.name)
        self._report_of(jax.process_index()).write_bytes(json.dumps(files).encode())

    def _report_of(self, process: int) -> Path:
        return self._folder / f"{process}.json"

    def _commit(self) -> None:
        manifest = self.manifest
        forget_listings(self.path)
        for process in range(jax.process_count()):
            report = self._report_of(process)
            if not report.exists():
                raise RuntimeError(f"process {process} failed to save. Its own error says why.")
            for table, list_name, file in json.loads(report.read_bytes()):
                getattr(manifest.tables[table], list_name).append(BlockFile(*file))
            report.unlink()
        manifest.arrays_checksum = _dense.checksum(self._folder)
        if is_remote(self.path):  # An object appears whole, and is safe once it is written.
            (self.path / FILE_NAME).write_bytes(_manifest.encode(manifest))
            return
        (self._folder / FILE_NAME).write_bytes(_manifest.encode(manifest))
        arrays = self._folder / _dense.FOLDER_NAME
        paths = [*entries_under(arrays), arrays, self._folder / FILE_NAME, self._folder, self.path]
        for path in [*paths, self.path.parent]:
            if path.exists():
                sync(path)
        (self._folder / FILE_NAME).replace(self.path / FILE_NAME)
        sync(self.path)

    def _clean_up(self) -> None:
        """Removes the save before this one, or this one if it failed."""
        forget_listings(self.path)
        has_any = (self.path / FILE_NAME).exists()
        self._remove_all_but(_manifest.read(self.path).generation if has_any else 0)

    def _remove_all_but(self, generation: int) -> None:
        for name in names_in(self.path):
            if _manifest.is_generation(name) and name != _manifest.folder_name(generation):
                remove_folder(self.path / name)

    def _check_committed(self) -> None:
        forget_listings(self.path)
        has_any = (self.path / FILE_NAME).exists()
        found = _manifest.read(self.path) if has_any else None
        if found is None or found.generation != self.manifest.generation:
            raise RuntimeError("another process failed to save. Its own error says why.")
        self.manifest.tables = found.tables


def _only_writer(path: Path) -> FileLock:
    try:
        return FileLock(path / ".lock", optional=True)
    except BlockingIOError:
        raise CheckpointError(f"another job is saving to {path} at this moment.") from None
