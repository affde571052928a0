"""Saves and restores all the arrays that are not a table's rows.

Each is a file of its bytes. Only a job of several processes has Orbax write them, since no host may
have room for them all.
"""

import contextlib
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jembed._blocks._leaves import Leaf, check_concrete, sharding_of
from jembed._blocks._processes import PATIENCE_SECONDS, import_orbax
from jembed._system._files import entries_under, write_from
from jembed._system._paths import is_remote
from jembed.sharding._mapping import to_host
from jembed.storage._safetensors import bytes_of
from jembed.storage.checkpoints._manifest import Manifest, SavedArray, damaged

FOLDER_NAME = "arrays"


def wants_orbax(path: Path) -> bool:
    """Its arrays do not reach every object store."""
    return jax.process_count() > 1 and not is_remote(path)


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def type_of(value: Any, name: str) -> tuple[tuple[int, ...], str]:
    if isinstance(value, bool | int | float):
        value = jnp.asarray(value)  # A step under jit would make it this.
    if not hasattr(value, "dtype") or value.dtype == object:
        raise TypeError(f"{name} is a {type(value).__name__}, but only arrays can be saved.")
    return tuple(value.shape), str(value.dtype)


def describe(
    leaves: Mapping[str, Leaf], is_raw: bool = False
) -> tuple[dict[str, SavedArray], dict[str, Any]]:
    """The manifest's entries, and the tree to store. Raw arrays are gathered from a mesh."""
    entries = {}
    tree: dict[str, Any] = {}
    for name, leaf in leaves.items():
        value = leaf.get()
        shape, dtype = type_of(value, name)
        check_concrete(value, name)
        if isinstance(value, bool | int | float):
            value = np.asarray(value, dtype)
        value = jax.random.key_data(value) if _is_key(value) else value
        place: int | str | None = None  # Orbax refuses an empty array.
        if value.ndim == 0:  # Each table has a count, and a file for each would take a while.
            place = np.asarray(value).tobytes().hex()
        elif value.size:
            place = len(tree)
            if _is_spread(value):
                with jax.set_mesh(None):
                    tree[str(place)] = to_host(value) if is_raw else value
            else:  # Orbax refuses an array that each of several processes has for itself.
                tree[str(place)] = np.array(value)
        entries[name] = SavedArray(shape, dtype, place)
    return entries, tree


def _is_spread(value: Any) -> bool:
    """Whether it has a place on a mesh of the whole job."""
    if (sharding := sharding_of(value)) is None:
        return False
    alone = jax.process_count() == 1
    return len(sharding.device_set) > 1 and (alone or not sharding.is_fully_addressable)


def check_path(path: Path) -> None:
    if "\\" in path.as_posix():
        raise ValueError(
            f"{path} has a backslash, which Orbax takes for a slash. Use another name."
        )


def start_saving(folder: Path, manifest: Manifest, tree: dict[str, Any]) -> Callable[[], None]:
    """The function that it returns waits until the arrays are written."""
    if tree and manifest.arrays_format == "orbax":
        ocp = import_orbax()
        # Orbax finds the parts of an OCDBT database by a glob. Under "run[1]" it would lose them.
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt="[" not in str(folder))
        # It ends here, since Orbax's thread pools refuse all work once Python has begun to exit.
        with ocp.AsyncCheckpointer(handler, PATIENCE_SECONDS) as checkpointer:
            checkpointer.save(folder / FOLDER_NAME, args=ocp.args.PyTreeSave(tree))
    elif tree and jax.process_index() == 0:
        thread = ThreadPoolExecutor(1, "jembed-save")
        written = thread.submit(_write_files, folder / FOLDER_NAME, tree)
        thread.shutdown(wait=False)
        return written.result
    return lambda: None


def _write_files(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    folder.mkdir()
    for place, array in arrays.items():
        with (folder / f"{place}.bin").open("wb") as file:
            write_from(file, bytes_of(array))


def checksum(folder: Path) -> int:
    total = 0
    for path in entries_under(folder / FOLDER_NAME):
        if not path.name.startswith(".") and path.is_file():
            with path.open("rb") as file:
                while data := file.read(1 << 24):
                    total = zlib.crc32(data, total)
    return total


def verify(folder: Path, manifest: Manifest) -> None:
    if checksum(folder) != manifest.arrays_checksum:
        cause = f"a file in {folder.name}/{FOLDER_NAME} is missing, cut short or changed"
        raise damaged(folder.parent, cause)


def load(folder: Path, manifest: Manifest, leaves: Mapping[str, Leaf]) -> dict[str, Any]:
    """New values for the `leaves`, each placed as the old one is."""
    olds = {name: leaf.get() for name, leaf in leaves.items()}
    is_raw = manifest.arrays_format == "raw"
    tree = {} if is_raw else _load_with_orbax(folder, manifest, olds)
    values = {}
    for name, old in olds.items():
        shape, dtype, place = manifest.arrays[name]
        stored = jax.eval_shape(jax.random.key_data, old) if _is_key(old) else None
        kind = (shape, jnp.dtype(dtype)) if stored is None else (stored.shape, stored.dtype)
        if isinstance(place, int) and not is_raw:
            value = tree[str(place)]
        else:
            value = np.frombuffer(_read_bytes(folder, place), kind[1]).reshape(kind[0])
        values[name] = _like(old, value)
    return values


def _read_bytes(folder: Path, place: int | str | None) -> bytes:
    if isinstance(place, int):
        return (folder / FOLDER_NAME / f"{place:d}.bin").read_bytes()
    return bytes.fromhex(place or "")


def _load_with_orbax(folder: Path, manifest: Manifest, olds: Mapping[str, Any]) -> dict[str, Any]:
    places = {name: manifest.arrays[name].place for name in olds}
    if not (stored := {str(at): olds[name] for name, at in places.items() if isinstance(at, int)}):
        return {}
    ocp = import_orbax()
    wanted = {
        place: ocp.ArrayRestoreArgs(sharding=sharding_of(old))
        if _is_spread(old) and not _is_key(old)
        else ocp.RestoreArgs(restore_type=np.ndarray)
        for place, old in stored.items()
    }
    check_path(folder.parent)
    item = dict.fromkeys(wanted, 0)
    arguments = ocp.args.PyTreeRestore(item, restore_args=wanted, partial_restore=True)
    with (
        _on_disk(folder / FOLDER_NAME) as local,
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer,
    ):
        return checkpointer.restore(local, args=arguments)


@contextlib.contextmanager
def _on_disk(folder: Path) -> Iterator[Path]:
    """A checkpoint may have been copied to an object store that Orbax's arrays do not reach."""
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        for path in entries_under(folder):
            copy = Path(temporary, *path.parts[len(folder.parts) :])
            copy.mkdir() if path.is_dir() else copy.write_bytes(path.read_bytes())
        yield Path(temporary)


def _like(old: Any, value: Any) -> Any:
    if isinstance(old, bool | int | float):
        return value.item()
    if isinstance(old, np.ndarray | np.generic):
        return np.array(value)
    if _is_key(old):
        value = jax.random.wrap_key_data(value, dtype=old.dtype)
    elif old.weak_type and old.ndim == 0:
        value = value.item()
    sharding = sharding_of(old)
    return jnp.asarray(value) if sharding is None else jax.device_put(value, sharding)
