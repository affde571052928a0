"""Finds out how a function uses its tables, and whether padding would change its answers."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.extend.source_info_util import summarize

from jembed._core._deferred import operation
from jembed._core._jaxprs import equations, within

_LOOKUPS = {"jembed_pool", "jembed_gather_each", "find_keys"}
_SEARCHES = {"top_k", "keys_by_row"}
_PASSING = {"stop_gradient", "optimization_barrier", "name"}
_FINE_TOLERANCE, _COARSE_TOLERANCE, _MOST_UNEQUAL = 2e-4, 0.02, 0.1
"""Programs for two sizes round differently, and that may swap results that nearly tie."""


def use_of(jaxpr: Jaxpr, kind: Any) -> str:
    """ "lookup" if arrays of this type are only read by id, "search" if by `top_k`, or "array"."""

    def has_one(atoms: Sequence[Any]) -> bool:
        found = ((getattr(x.aval, "shape", None), getattr(x.aval, "dtype", None)) for x in atoms)
        return (kind.shape, kind.dtype) in found

    users = [eqn for eqn in equations(jaxpr) if has_one(eqn.invars)]
    names = {_name_of(eqn) for eqn in users if not _only_passes(eqn, has_one)} - _PASSING
    if has_one(jaxpr.outvars) or names - _LOOKUPS - _SEARCHES:
        return "array"
    return "search" if names & _SEARCHES else "lookup"


def _name_of(eqn: JaxprEqn) -> str:
    return eqn.params["name"] if eqn.primitive is operation else eqn.primitive.name


def _only_passes(eqn: JaxprEqn, has_one: Any) -> bool:
    """Whether it hands the array whole to inner programs. A scan may slice it."""
    return any(has_one(inner.invars) for inner in jaxprs_in_params(eqn.params))


def check_keeps_rows_apart(jaxpr: Jaxpr, batches: Collection[str]) -> None:
    """Refuses a sum, a product or a ranking of floats along an axis that would be padded."""
    for outer, eqn in ((top, each) for top in jaxpr.eqns for each in within(top)):
        for atom, axis in _mixed_axes(eqn):
            aval = atom.aval
            names = set(re.findall(r"\w+", str(aval.shape[axis])))
            if jnp.issubdtype(aval.dtype, jnp.floating) and names & set(batches):
                where = summarize(eqn.source_info) or summarize(outer.source_info)
                refuse_padding(f"its {eqn.primitive.name} at {where} runs along the batch")


def _mixed_axes(eqn: JaxprEqn) -> Iterator[tuple[Any, int]]:
    name, params = eqn.primitive.name, eqn.params
    axes: Sequence[int] = ()
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        axes = params["axes"]
    elif name == "dot_general":
        axes = params["dimension_numbers"][0][0]
    elif name in ("sort", "top_k", "approx_top_k"):
        given = params.get("dimension", params.get("reduction_dimension", params.get("axis", -1)))
        axes = (given,)
    return ((eqn.invars[0], axis) for axis in axes)


def tolerance_for(jaxpr: Jaxpr, platform: str) -> float:
    """Of a result's largest value. An accelerator multiplies float32 at a lower precision."""
    dtypes = {getattr(x.aval, "dtype", None) for eqn in equations(jaxpr) for x in eqn.outvars}
    is_coarse = platform != "cpu" or dtypes & {np.dtype(jnp.bfloat16), np.dtype(np.float16)}
    return _COARSE_TOLERANCE if is_coarse else _FINE_TOLERANCE


def check_same_answers(
    paths: Sequence[str], exact: Sequence, padded: Sequence, tolerance: float
) -> None:
    for path, wanted, found in zip(paths, exact, padded, strict=True):
        if not wanted.size:
            continue
        if jnp.issubdtype(wanted.dtype, jnp.floating):
            wanted, found = wanted.astype(np.float64), found.astype(np.float64)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            is_same = np.allclose(found, wanted, 0, tolerance * scale, equal_nan=True)
        else:
            is_same = np.mean(wanted != found) <= _MOST_UNEQUAL
        if not is_same:
            refuse_padding(f"{path} is different when the example is padded")


def refuse_padding(cause: str) -> NoReturn:
    raise ValueError(
        f"padding a request would change this function's answer: {cause}. Let each row's answer"
        " depend on that row alone, with candidates in Bags or on a second axis. Or pass"
        ' pad="capacity" or pad=False, and the server compiles for each size that it meets.'
    )
