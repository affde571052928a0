"""What the tests of sharding share."""

import math

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jembed

needs_8_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
both_axis_types = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])


def make_mesh(*sizes, explicit=False):
    devices = np.array(jax.devices()[: math.prod(sizes)]).reshape(sizes)
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(devices, ("x", "y")[: len(sizes)], axis_types=(kind,) * len(sizes))


def put(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def sharded(scheme, **fields):
    return jembed.Placement(sharding=scheme, **fields)


def draw_ids(kind, rng, num_rows, shape):
    if kind == "uniform":
        return rng.integers(0, num_rows, shape).astype(np.int32)
    if kind == "zipf":
        return ((rng.zipf(1.2, shape) - 1) % num_rows).astype(np.int32)
    if kind == "one owner":  # on 2, 3, 4 and 8 striped shards
        return (rng.integers(0, -(-num_rows // 24), shape) * 24).astype(np.int32)
    return np.full(shape, num_rows - 1, np.int32)
