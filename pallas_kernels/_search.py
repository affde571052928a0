"""Searches sorted integers with all of a team's lanes."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed.pallas_kernels._team import NOWHERE, Scalar, Team


def first_true(
    team: Team, test: Callable[[Array, Array], Array], low: Scalar, high: Scalar, probes: int = 4
) -> Array:
    """The first index from `low` on where `test(index, wanted)` holds, or else `high`.

    Each round tries at least `probes` places at once. If the test does not stay true once it has
    been, the result is just some index from `low` to `high`.
    """
    in_flight = math.ceil(probes / team.tiling.lanes)
    probes = in_flight * team.tiling.lanes

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, size = bounds
        step = lax.div(size, np.int32(probes + 1)) + 1

        def probe(turn: Array, _: Scalar) -> Array:
            distance = (turn + 1) * step - 1
            inside = distance < size
            return jnp.where(~inside | test(low + distance, inside), turn, NOWHERE)

        passed = jnp.minimum(team.least(probes, probe, in_flight), np.int32(probes)) * step
        return low + passed, jnp.minimum(size - passed, step - 1)

    return lax.while_loop(lambda bounds: bounds[1] > 0, narrow, (low, high - low))[0]
