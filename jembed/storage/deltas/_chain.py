"""Decides whether a copy of a model is at the save that a delta follows."""

from collections.abc import Mapping

import numpy as np

from jembed._blocks import _precision, _processes
from jembed._blocks._digests import Digest
from jembed._blocks._table_rows import ROWS, Block, Spec
from jembed.storage import _origins
from jembed.storage._origins import Origin, Standing
from jembed.storage.checkpoints._manifest import CheckpointError, Manifest
from jembed.storage.checkpoints._restoring import Restoring

_ADVICE = "Apply the deltas in order, or restore the checkpoint first."


def name_of(delta: Manifest) -> str:
    """A folded checkpoint has its identity too, but a delta cannot finish restoring that."""
    return f"delta {delta.identity}"


def check_follows(
    delta: Restoring, standings: Mapping[str, Standing]
) -> tuple[dict[str, Origin | None], frozenset[str]]:
    """Returns the tables' origins, and the saves that the model will have left behind.

    A table that has the delta's result already passes too, so a delta may be applied twice.
    """
    manifest = delta.manifest
    origins = {name: standing.origin(trusts_store=True) for name, standing in standings.items()}
    passed = _origins.passed_by(delta.inventory, origins.values())
    if manifest.identity in passed:
        raise CheckpointError(
            f"{delta.path} is older than the save that this model is at. Apply only later deltas,"
            " or restore the checkpoint to go back."
        )
    with _processes.all_or_none():
        sampled_rows = {
            name: list(delta.blocks(name, saved.sampled_rows))
            for name, saved in manifest.tables.items()
        }
    for name, standing in standings.items():
        if standing.unfinished is None:
            _check_table(delta, name, standing, origins[name] or Origin(), sampled_rows[name])
    # A delta of version 1 names only its parent.
    return origins, frozenset(manifest.passed or {*passed, manifest.follows or ""})


def _check_table(
    delta: Restoring, name: str, standing: Standing, origin: Origin, sampled_rows: list[Block]
) -> None:
    manifest, spec = delta.manifest, delta.inventory.tables[name].spec
    saved = manifest.tables[name]
    fitting = {saved.parent, *saved.digests}
    fits = bool(origin.saves & {manifest.follows, manifest.identity} or origin.digests & fitting)
    if fits and standing.is_proven:
        return
    for block in sampled_rows:
        _check_sampled_rows(delta, name, block)
    if fits:
        return
    is_behind = bool(origin.saves & set(manifest.passed))
    if saved.parent is None:
        fits = not is_behind
    elif spec.precision == saved.spec.precision:
        fits = standing.digest in fitting
    elif not any(digest.precision == saved.spec.precision for digest in origin.digests):
        # Its rows were rounded from others that are not known, so only its keys can be compared.
        fits = not is_behind and (spec.num_rows is not None or _has_keys(standing.digest, fitting))
    if not fits:
        raise CheckpointError(f"table {name!r} is not at the save before {delta.path}. {_ADVICE}")


def _has_keys(found: Digest, fitting: set[Digest | None]) -> bool:
    return any(digest.keys == found.keys for digest in fitting if digest)


def _check_sampled_rows(delta: Restoring, name: str, block: Block) -> None:
    table = delta.inventory.tables[name]
    wrong = block.ids[_differ(table.read(block.ids), block.arrays[ROWS], table.spec)]
    for new in delta.blocks(name) if wrong.size else ():
        if (new := new.select(np.isin(new.ids, wrong))).ids.size:
            is_applied = ~_differ(table.read(new.ids), new.arrays[ROWS], table.spec)
            wrong = np.setdiff1d(wrong, new.ids[is_applied])
    if wrong.size:
        raise CheckpointError(
            f"row {wrong.min():,} of table {name!r} is not as it was in the save before"
            f" {delta.path}. {_ADVICE}"
        )


def _differ(found: np.ndarray, expected: np.ndarray, spec: Spec) -> np.ndarray:
    ours, theirs = (_precision.as_floats(r, spec).astype(np.float64) for r in (found, expected))
    # Another kind of device may round an integer code the other way.
    is_exact = spec.codec is None or spec.codec.is_float
    step = 0 if is_exact else np.ptp(theirs, axis=1) / (2**spec.codec.bits - 1)  # type: ignore[union-attr]
    is_close = np.isclose(ours, theirs, 0, 1.01 * np.reshape(step, (-1, 1)), equal_nan=True)
    return np.asarray(~is_close.all(axis=1))
