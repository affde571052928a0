"""The gradient of per-id weights: a team multiplies one id's row with its bag's cotangent."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed.pallas_kernels._launch import Task, launch
from jembed.pallas_kernels._team import Ref, Team, in_row, over_tiles
from jembed.pallas_kernels._tiling import lookup_tiling


def row_dots(inputs: tuple, interpret: bool) -> Array:
    """As `Kernels.dots`, whose arguments are the `inputs`."""
    table, rows, *_ = inputs
    tiling = lookup_tiling(table.shape[1], table.dtype)
    task = Task(_dot, inputs, jax.ShapeDtypeStruct(rows.shape, np.float32), rows.size, tiling)
    return launch([task], name="jembed_dots", interpret=interpret)[0]


def _dot(team: Team, position: Array, inputs: tuple, out: Ref) -> None:
    table, rows, by_bag, bags, argmax = inputs
    row, bag = team.read(rows, position), team.read(bags, position)
    wanted = (row >= 0) & (row < table.shape[0]) & (bag >= 0) & (bag < by_bag.shape[0])

    def add_tile(tile: Array, total: Array) -> Array:
        values = team.load(table, row, tile, wanted).astype(np.float32)
        products = values * team.load(by_bag, bag, tile, wanted)
        if argmax is not None:
            has_won = team.load(argmax, bag, tile, wanted) == position
            products = jnp.where(has_won, products, np.float32(0))
        return total + in_row(team, tile, products)

    team.write(out, position, team.sum(over_tiles(team, add_tile, team.broadcast(np.float32(0)))))
