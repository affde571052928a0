"""The functions on sharded arrays: under jit, on both kinds of axes, and inside shard_map."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jembed
from jembed.sharding import ColumnWise, Grid, Replicated, RowWise, shard_batch

from meshes import both_axis_types, make_mesh, needs_8_devices, put, sharded
from support import MODES, W, assert_close, assert_equal, assert_trees_close, normal, random_bags

pytestmark = needs_8_devices

TABLE = normal(16, 8)
IDS = np.random.default_rng(0).integers(0, 16, (8, 3)).astype(np.int32)
LAYOUTS = {
    "rows": (RowWise("x"), ("x",)),
    "columns": (ColumnWise("y"), (None, "y")),
    "grid": (Grid("y", "x"), ("y", "x")),
    "replicated": (Replicated(), ()),
}


def plain_loss(table, weights):
    return jnp.sin((table[IDS] * weights[..., None]).sum(1)).sum()


@both_axis_types
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_gradients_and_steps_under_pjit(layout, explicit):
    (scheme, spec), mesh = LAYOUTS[layout], make_mesh(2, 4, explicit=explicit)
    placement = None if explicit else sharded(scheme, device=mesh)
    rule, weights = jembed.optim.rowwise_adagrad(0.1), normal(8, 3)

    def loss(table, weights, ids):
        return jnp.sin(jembed.embedding_bag(table, ids, weights=weights, placement=placement)).sum()

    def everything(table, state, weights, ids):
        sparse = jembed.grad(loss)(table, weights, ids)
        assert isinstance(sparse, jembed.SparseGrad)
        tangent = jax.jvp(lambda *both: loss(*both, ids), (table, weights), (table, weights))
        dense = jax.grad(loss, (0, 1))(table, weights, ids)
        return rule.apply(table, state, sparse), tangent, dense, sparse

    by_table, by_batch = NamedSharding(mesh, P(*spec)), NamedSharding(mesh, P("x"))
    with jax.set_mesh(mesh if explicit else None):
        table = jax.device_put(TABLE, by_table)
        step = jax.jit(everything, in_shardings=(by_table, None, by_batch, by_batch))
        (stepped, state), *derivatives, sparse = step(
            table, rule.init(table), *jax.device_put((weights, IDS), by_batch)
        )
        ids, rows = np.asarray(sparse.ids), np.asarray(sparse.rows)
        sparse = np.asarray(sparse.to_dense())

    both = jnp.asarray(TABLE), weights
    grads = jax.grad(plain_loss, (0, 1))(*both)
    assert_trees_close(derivatives, [jax.jvp(plain_loss, both, both), grads])
    assert_close(sparse, grads[0])
    assert_equal(ids[ids >= 0], np.unique(IDS))
    assert_close(rows[ids >= 0], grads[0][np.unique(IDS)])
    assert_trees_close((stepped, state), rule.apply(TABLE, rule.init(TABLE), grads[0]))
    assert stepped.sharding.is_equivalent_to(by_table, 2)
    by_row = NamedSharding(mesh, P(*spec[:1]))
    assert state.slots["accumulator"].sharding.is_equivalent_to(by_row, 1)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("layout", ["rows", "grid"])
def test_inside_a_shard_map_of_the_users(layout, check_vma):
    (scheme, spec), mesh = LAYOUTS[layout], make_mesh(2, 4)
    rule, weights, batch = jembed.optim.sgd(0.1), normal(8, 3), P(("x", "y"))
    mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=check_vma)

    def local_loss(shard, weights, ids):
        pooled = jembed.embedding_bag(shard, ids, weights=weights, placement=sharded(scheme))
        return jnp.sin(pooled).sum()

    @mapped(in_specs=(P(*spec), batch, batch), out_specs=P())
    def loss(*arguments):
        return lax.psum(local_loss(*arguments), ("x", "y"))

    @mapped(in_specs=(P(*spec), batch, batch), out_specs=P(*spec))
    def whole_step(shard, *arguments):
        grad = jembed.grad(local_loss)(shard, *arguments)
        return rule.apply(shard, rule.init(shard), grad)[0]

    expected = jax.grad(plain_loss)(jnp.asarray(TABLE), weights)
    from_outside = jax.jit(jembed.grad(loss))(TABLE, weights, IDS)
    assert isinstance(from_outside, jembed.SparseGrad)
    with jax.set_mesh(mesh):
        assert_close(from_outside.to_dense(), expected)
    if check_vma or layout == "grid":  # Unchecked, the user sums over the axes that have copies.
        assert_close(jax.jit(whole_step)(TABLE, weights, IDS), TABLE - 0.1 * np.asarray(expected))


@pytest.mark.parametrize("manual", ["x", "y"])
def test_inside_a_shard_map_over_some_of_the_axes(manual):
    mesh = make_mesh(2, 4, explicit=True)

    @jax.shard_map(in_specs=(P(), P(manual)), out_specs=P(manual), axis_names={manual})
    def pooled(table, ids):
        return jembed.embedding_bag(table, ids)

    with jax.set_mesh(mesh):
        table = put(TABLE, mesh, "y" if manual == "x" else "x")
        loss = lambda table: jnp.sin(pooled(table, put(IDS, mesh, manual))).sum()
        grad = jax.jit(jembed.grad(loss))(table)
        grad = grad.to_dense() if isinstance(grad, jembed.SparseGrad) else grad
    assert_close(grad, jax.grad(plain_loss)(jnp.asarray(TABLE), np.ones((8, 3), np.float32)))


@both_axis_types
@pytest.mark.large
def test_gradients_stay_sparse_through_scan_remat_casts_and_sums(explicit):
    mesh = make_mesh(2, 4, explicit=explicit)

    def loss(table, ids, placement=None):
        def one(total, scale):
            rows = jembed.embedding(table * 2.0, ids, placement=placement)
            return total + jnp.sin(rows * scale).sum(), None

        total = lax.scan(jax.checkpoint(one), 0.0, jnp.arange(3.0))[0]
        whole_batch = random_bags(16)
        narrow = table.astype(jnp.bfloat16).astype(jnp.float32)
        return total + jembed.embedding_bag(narrow, whole_batch, placement=placement).sum()

    placed = functools.partial(loss, placement=sharded(RowWise("y")))
    with jax.set_mesh(mesh):
        arguments = put(TABLE, mesh, "y"), put(IDS, mesh, ("x", "y"))
        grad = jax.jit(jembed.grad(placed))(*arguments)
        stacked = jax.jit(lambda g: lax.scan(lambda *_: (None, g), None, length=2)[1])(grad)
        summed = jax.jit(jembed.optim.accumulate)(stacked), grad + grad.coalesce()
        norm, summed = jembed.optim.global_norm(grad), [each.to_dense() for each in summed]
    expected = jax.grad(loss)(TABLE, IDS)
    assert_trees_close(summed, [2 * expected] * 2)
    assert_close(norm, np.linalg.norm(expected))


def test_vmap_over_ids_and_over_tables():
    mesh, tables, ids = make_mesh(4), normal(2, 16, 8), np.stack([IDS, IDS[::-1]])

    def everything(tables, placement=None):
        loss = lambda table, ids: jnp.sin(
            jembed.embedding_bag(table, ids, placement=placement)
        ).sum()
        grad = jax.value_and_grad(loss)
        return jax.vmap(grad)(tables, ids), jax.vmap(grad, (None, 0))(tables[0], ids)

    with jax.set_mesh(mesh):
        actual = jax.jit(everything, static_argnums=1)(tables, sharded(RowWise("x")))
    assert_trees_close(actual, everything(tables))


@pytest.mark.parametrize("exchange", ["gather", "all_to_all"])
def test_a_bag_that_spans_shards_is_reduced_as_a_whole(exchange):
    placement = sharded(RowWise("x", exchange=exchange), device=make_mesh(2))
    bags = np.array([[0, 1, 3], [-1, -1, -1]])
    look_up = functools.partial(jembed.embedding_bag, padding_id=-1, placement=placement)
    results = jax.jit(lambda: [look_up(table, bags, mode=m) for table in (W, -W) for m in MODES])()
    expected = [11, 11 / 3, 11 / 3**0.5, 8, -11, -11 / 3, -11 / 3**0.5, -1]
    assert_close(np.array(results)[..., 0], np.stack([expected, np.zeros(8)], axis=1))


@pytest.mark.parametrize("scheme", [RowWise, ColumnWise])
def test_rows_travel_as_bfloat16_if_asked(scheme):
    placement = sharded(scheme("x", wire_dtype=jnp.bfloat16), device=make_mesh(4))
    rows, backward = jax.vjp(
        lambda table: jembed.embedding(table, np.arange(16), placement=placement), TABLE
    )
    rounded = TABLE.astype(jnp.bfloat16)
    assert rows.dtype == np.float32
    assert_equal(rows, rounded)
    assert_equal(backward(TABLE)[0], rounded)


@both_axis_types
def test_selecting_and_adding_slices(explicit):
    mesh, x, ids = make_mesh(2, 4, explicit=explicit), normal(2, 16, 3), IDS[:, :2]
    placement = None if explicit else sharded(RowWise("y"))
    slices, counts = normal(2, 8, 2, 3), np.arange(16, dtype=np.int32) * 3

    def everything(x, counts, ids, slices, placement=None):
        def loss(x, slices):
            added = jembed.index_add(x, ids, slices, axis=1, placement=placement)
            return jnp.sin(jembed.index_select(added, ids, axis=1, placement=placement)).sum()

        return (
            jax.value_and_grad(loss, (0, 1))(x, slices),
            jembed.index_select(counts, ids, placement=placement),
            jembed.index_add(counts, ids, ids, placement=placement),
            jembed.batch_index_select([x, counts], [ids % 2, ids]),
        )

    with jax.set_mesh(mesh):
        arguments = put(x, mesh, None, "y"), put(counts, mesh, "y"), put(ids, mesh, "x")
        actual = jax.jit(everything, static_argnums=4)(
            *arguments, put(slices, mesh, None, "x"), placement
        )
    assert_trees_close(actual, everything(x, counts, ids, slices))


@both_axis_types
def test_sequences_in_parts(explicit):
    mesh, bags = (
        make_mesh(4, explicit=explicit),
        random_bags(16, (3, 0, 1, 4, 4, 0, 2, 1), weighted=True),
    )

    def loss(table, bags):
        rows = jembed.embedding(table, bags)
        padded, mask = jembed.pad_sequences(rows, bags, 4)
        sums = jembed.segment_sum(rows, offsets=bags.offsets)
        return jnp.sin(padded).sum() + jnp.cos(sums).sum(), (padded, mask.astype(int), sums)

    with_grad = jax.jit(jax.value_and_grad(loss, has_aux=True))
    with jax.set_mesh(mesh):
        parts = shard_batch(bags, P("x"))
        in_parts = with_grad(put(TABLE, mesh, "x"), parts)
        whole = with_grad(put(TABLE, mesh, "x"), bags)
    expected = with_grad(TABLE, bags)
    for actual in (in_parts, whole, with_grad(TABLE, jax.device_get(parts))):
        assert_trees_close(actual, expected)


@both_axis_types
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_unique_is_that_of_the_whole_array_and_replicated(axis, explicit):
    mesh, x = make_mesh(2, 4, explicit=explicit), np.tile(IDS[:4, :2] % 3, (2, 2))
    expected = np.unique(x, True, True, True, axis)
    mixes = [(i, j, k) for i in (False, True) for j in (False, True) for k in (False, True)]

    def every_mix(x, size):
        names = "return_index", "return_inverse", "return_counts"
        return [
            jembed.unique(x, axis=axis, size=size, **dict(zip(names, m, strict=True)))
            for m in mixes
        ]

    with jax.set_mesh(mesh):
        x, size = put(x, mesh, "x", "y"), expected[-1].size
        for results in (every_mix(x, None), jax.jit(every_mix, static_argnums=1)(x, size)):
            for mix, found in zip(mixes, results, strict=True):
                wanted = [each for each, on in zip(expected, (True, *mix), strict=True) if on]
                for position, (got, want) in enumerate(
                    zip(jax.tree.leaves(found), wanted, strict=True)
                ):
                    is_flat = position > 0 and axis is not None
                    assert_equal(got, want.reshape(-1) if is_flat else want)
                    assert got.sharding.is_fully_replicated and len(got.devices()) == 8


def test_bad_ids_on_one_device():
    mesh, ids = make_mesh(4), np.array([1, 2, 3, 99], np.int32)
    look_up = functools.partial(jembed.embedding, placement=sharded(RowWise("x"), device=mesh))
    with pytest.raises(IndexError, match=r"ids\[3\] is 99"):
        look_up(TABLE, ids)
    table = put(TABLE, mesh, "x")
    with pytest.warns(jembed.BadIdWarning, match="has 16 rows, but .* is 99"):
        rows = np.asarray(jax.jit(look_up)(table, ids))
    assert_equal(rows, [*TABLE[1:4], np.zeros(8)])
    failing = jax.jit(functools.partial(look_up, out_of_range="error"))
    assert_equal(failing(table, ids % 16), TABLE[ids % 16])
    with pytest.raises(Exception, match="is 99"):
        jax.block_until_ready(failing(table, ids))


def test_a_table_that_is_reduced_along_the_batchs_axis():
    """Such a table's dense gradient is left unsummed along that axis, as JAX's gather leaves it."""
    rule = jembed.optim.rowwise_adagrad(0.1)

    def loss(table, ids):
        return jnp.sin(jembed.embedding(table, ids)).sum()

    def step(table, ids):
        stepped, _ = rule.apply(table, rule.init(table), jembed.grad(loss)(table, ids))
        return jembed.embedding(table, ids), jax.grad(loss)(table, ids), stepped

    expected = TABLE[IDS], jax.grad(lambda t: jnp.sin(t[IDS]).sum())(TABLE), step(TABLE, IDS)[2]
    with jax.set_mesh(mesh := make_mesh(2, 4, explicit=True)):
        table = jax.device_put(TABLE, NamedSharding(mesh, P("y", None, reduced={"x"})))
        rows, grad, stepped = jax.jit(step)(table, put(IDS, mesh, "x"))
        assert grad.sharding.spec.unreduced == {"x"}
        assert_trees_close((rows, jax.sharding.reshard(grad, P()), stepped), expected)
        assert_equal(jembed.embedding(table, IDS), TABLE[IDS])
