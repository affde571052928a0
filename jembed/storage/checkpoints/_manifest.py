"""The file that says what a checkpoint, a delta or an export holds. See docs/formats.md."""

import dataclasses
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jembed._blocks._digests import Digest
from jembed._blocks._table_rows import Field, Spec
from jembed._system._files import forget_listings, names_in

FILE_NAME = "jembed.json"
Kind = Literal["checkpoint", "delta", "export"]
VERSIONS: dict[Kind, int] = {"checkpoint": 4, "delta": 4, "export": 1}
CALLED: dict[Kind, str] = {"checkpoint": "a checkpoint", "delta": "a delta", "export": "an export"}


class CheckpointError(ValueError):
    """A checkpoint, a delta or an export is damaged, is not one, or does not fit the model.

    It is a `ValueError`. The message names the file or the first difference. `restore` and
    `apply_delta` check everything before they change the model.

    Examples:
        >>> import tempfile
        >>> import jembed
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> checkpoint = jembed.save(folder.name, jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
        >>> jembed.restore(folder.name, nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0))))
        Traceback (most recent call last):
        jembed.CheckpointError: ... does not fit this model: it lacks the table 'item', ...
        >>> folder.cleanup()
    """


class BlockFile(NamedTuple):
    """Its name is made of numbers alone, so nothing that a user or a file says becomes a path."""

    process: int
    number: int
    num_rows: int
    first_row: int | None
    """If the rows are consecutive. Otherwise the file has their ids."""
    size: int
    checksum: int
    summary: Sequence[int] | None = None
    """Since version 3: the checksum of its ids and fingerprints, and its digest's two numbers."""

    @property
    def name(self) -> str:
        return block_name(self.process, self.number)


def block_name(process: int, number: int) -> str:
    return f"{process:d}-{number:06d}.safetensors"


@dataclasses.dataclass
class SavedTable:
    spec: Spec
    notes: Any = None
    blocks: list[BlockFile] = dataclasses.field(default_factory=list)
    removed: list[BlockFile] = dataclasses.field(default_factory=list)
    """In a delta: keys that the table no longer has."""
    sampled_rows: list[BlockFile] = dataclasses.field(default_factory=list)
    """In a delta: a few rows as they were in the save before."""
    parent: Digest | None = None
    """In a delta: that of the table in the save before."""
    digests: list[Digest] = dataclasses.field(default_factory=list)
    """Of the table in this save, and of the rows that it was rounded from, as far as known."""
    saves: list[str] = dataclasses.field(default_factory=list)
    """In a checkpoint of a copy: the identities of the saves that its rows came from."""
    setup: dict[str, Any] = dataclasses.field(default_factory=dict)
    """In a checkpoint, since version 4: how it was placed and trained. It is only reported."""

    @property
    def num_saved(self) -> int:
        return sum(file.num_rows for file in self.blocks)


LISTS = {"blocks": "blocks", "removed": "removed", "sampled_rows": "witnesses"}
"""A `SavedTable`'s lists of files, and their keys in the manifest."""


class SavedArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    place: int | str | None
    """Its number among the arrays, a scalar's bytes in hexadecimal, or None if it is empty."""


@dataclasses.dataclass
class Manifest:
    kind: Kind
    identity: str
    generation: int
    """Counts the saves to one path. Each has a folder of its own."""
    tables: dict[str, SavedTable]
    arrays: dict[str, SavedArray]
    arrays_checksum: int
    has_optimizer: bool
    batches: int | None
    extra: Any
    follows: str | None
    """In a delta: the identity of the save before it."""
    passed: list[str] = dataclasses.field(default_factory=list)
    """The identities of all the saves that came before it in a chain."""
    arrays_format: Literal["orbax", "raw"] = "orbax"
    program: Any = None
    """In an export: its function, and where its tables' rows are."""

    @property
    def folder_name(self) -> str:
        return folder_name(self.generation)

    @property
    def num_rows(self) -> int:
        return sum(table.num_saved for table in self.tables.values())

    def check_is_complete(self, path: Path) -> None:
        for name, table in self.tables.items() if self.kind == "checkpoint" else ():
            if table.spec.is_complete and (count := table.num_saved) != (
                wanted := table.spec.num_rows
            ):
                raise damaged(path, f"table {name!r} has {count:,} of its {wanted:,} rows")


def folder_name(generation: int) -> str:
    return f"save-{generation:d}"


def encode(manifest: Manifest) -> bytes:
    contents = {field.name: getattr(manifest, field.name) for field in dataclasses.fields(manifest)}
    del contents["kind"]
    if manifest.program is None:
        del contents["program"]
    contents["tables"] = {name: _encode_table(table) for name, table in manifest.tables.items()}
    contents["arrays"] = {name: array._asdict() for name, array in manifest.arrays.items()}
    head = {"format": f"jembed {manifest.kind}", "version": VERSIONS[manifest.kind]}
    return json.dumps({**head, "checksum": _checksum(contents), "contents": contents}).encode()


def _checksum(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents, separators=(",", ":")).encode())


def _encode_table(table: SavedTable) -> dict[str, Any]:
    spec = table.spec
    return {
        "num_embeddings": spec.num_rows,
        "features": spec.features,
        "precision": spec.precision,
        "state": {name: [field.shape, field.dtype.name] for name, field in spec.state.items()},
        "notes": table.notes,
        "parent": table.parent,
        "digests": table.digests,
        "saves": table.saves,
        "setup": table.setup,
        **{key: [file._asdict() for file in getattr(table, name)] for name, key in LISTS.items()},
    }


def _decode_table(table: dict[str, Any]) -> SavedTable:
    state = {name: Field(tuple(shape), jnp.dtype(d)) for name, (shape, d) in table["state"].items()}
    spec = Spec(table["num_embeddings"], table["features"], table["precision"], state)
    lists: dict[str, Any] = {
        n: [BlockFile(**file) for file in table[key]] for n, key in LISTS.items()
    }
    for files in lists.values():
        if any(type(n) is not int for file in files for n in (file.process, file.number)):
            raise ValueError("a block's name is not made of numbers")
    if any(field.dtype.hasobject for field in spec.fields.values()):
        raise ValueError("a table holds objects")
    saved = SavedTable(spec, table["notes"], setup=table.get("setup", {}), **lists)
    if "digests" in table:  # Since version 2
        saved.parent = table["parent"] and Digest(*table["parent"])
        saved.digests, saved.saves = [Digest(*each) for each in table["digests"]], table["saves"]
    return saved


def read(path: Path) -> Manifest:
    forget_listings(path)
    file = path / FILE_NAME
    if not file.is_file():
        raise _explain_absence(path)
    try:
        whole = json.loads(file.read_bytes())
    except ValueError as error:
        raise damaged(path, f"{FILE_NAME} is cut short, or is not JSON") from error
    name = whole.get("format") if isinstance(whole, dict) else None
    kind = next((kind for kind in VERSIONS if name == f"jembed {kind}"), None)
    if kind is None:
        raise CheckpointError(
            f"{file} is damaged, or was not written by jembed.save: its format is {name!r}."
        )
    if type(version := whole.get("version")) is not int or version < 1:
        raise damaged(path, f"{FILE_NAME} has no version")
    if version > VERSIONS[kind]:
        raise CheckpointError(
            f"{path} has version {version!r} of the {kind} format, but this release of jembed reads"
            f" up to version {VERSIONS[kind]}. Upgrade jembed."
        )
    try:
        contents = whole["contents"]
        if _checksum(contents) != whole["checksum"]:
            raise ValueError("its checksum is wrong")
        manifest = Manifest(kind, **contents)
        manifest.tables = {name: _decode_table(each) for name, each in contents["tables"].items()}
        manifest.arrays = {
            name: SavedArray(tuple(each["shape"]), each["dtype"], each["place"])
            for name, each in contents["arrays"].items()
        }
        if type(manifest.generation) is not int:
            raise ValueError("its generation is not a number")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, f"{FILE_NAME} is not valid ({error})") from error
    return manifest


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {cause}. Copy it again, or use an earlier save.")


def _explain_absence(path: Path) -> Exception:
    if path.is_file():
        return CheckpointError(
            f"{path} is a file, but a checkpoint is a folder. jembed.load_tables reads safetensors"
            " and NumPy files."
        )
    names = names_in(path)
    if any(is_generation(name) and name != folder_name(1) for name in names):
        return damaged(path, f"{FILE_NAME} is missing")
    if all(is_ours(name) for name in names):
        unfinished = f" A first save there did not finish, or {FILE_NAME} is lost." * bool(names)
        return FileNotFoundError(f"there is no checkpoint at {path}.{unfinished}")
    for name in sorted(names):
        if (path / name / FILE_NAME).is_file():
            return CheckpointError(f"{path} is not a checkpoint itself, but {path / name} is.")
    return CheckpointError(
        f"{path} was not written by jembed.save: it has no {FILE_NAME}, but has"
        f" {min(name for name in names if not is_ours(name))!r}."
    )


def is_ours(name: str) -> bool:
    """Whether a save, or Orbax around it, may have made this entry. Hidden ones do no harm."""
    return (
        name in (FILE_NAME, "_CHECKPOINT_METADATA") or name.startswith(".") or is_generation(name)
    )


def is_generation(name: str) -> bool:
    return name.startswith("save-") and name.removeprefix("save-").isdecimal()


def checked_extra(extra: Any) -> Any:
    """`extra` as it will be restored."""

    def plain(value: Any) -> Any:
        if hasattr(value, "dtype") and np.ndim(value) == 0:
            return value.item()
        raise TypeError(
            f"extra holds a {type(value).__name__}, but takes only what JSON does. Convert an array"
            " with .tolist(), or keep it in the model."
        )

    return json.loads(json.dumps(extra, default=plain))
