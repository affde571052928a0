"""jax.grad and jembed.grad against dense JAX, under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jembed
from jembed import Bags, SparseGrad

import reference
from support import MODES, assert_close, assert_trees_close, normal, random_bags

TABLE = normal(11, 4)
IDS = np.random.default_rng(0).integers(0, 11, (4, 3, 2))


def lookups(implementation, bags, mode, padding_id=None):
    """jembed's lookup and the dense one, as functions of the table and the weights."""

    def ours(table, weights=None):
        options = {"mode": mode, "padding_id": padding_id, "implementation": implementation}
        return jembed.embedding_bag(table, Bags(bags.ids, bags.offsets, weights), **options)

    def theirs(table, weights=None):
        return reference.dense_embedding_bag(table, bags, mode, padding_id, weights)

    return ours, theirs


def loss_of(lookup):
    return lambda *inputs: jnp.sin(lookup(*inputs)).sum()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_gradients_of_the_table_and_the_weights(implementation, mode, weighted):
    bags = random_bags(11, weighted=weighted)
    ours, theirs = lookups(implementation, bags, mode, padding_id=4)
    inputs, argnums = ((TABLE, bags.weights), (0, 1)) if weighted else ((TABLE,), (0,))
    expected = jax.jit(jax.grad(loss_of(theirs), argnums))(*inputs)
    assert_trees_close(jax.jit(jax.grad(loss_of(ours), argnums))(*inputs), expected)
    sparse = jax.jit(jembed.grad(loss_of(ours), argnums))(*inputs)
    assert [isinstance(grad, SparseGrad) for grad in sparse] == [True, False][: len(inputs)]
    assert_trees_close(sparse, expected)


@pytest.mark.parametrize("mode", ["sqrtn", "max"])
def test_jvp_and_second_derivatives(implementation, mode):
    bags = random_bags(11, weighted=True, spare=0)
    primals, tangents = (TABLE, bags.weights), (normal(11, 4, seed=1), normal(bags.capacity))

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(lookup):
        gradient = jax.grad(loss_of(lookup), (0, 1))
        along = lambda *p: sum(jnp.vdot(g, t) for g, t in zip(gradient(*p), tangents, strict=True))
        return (
            jax.jvp(lookup, primals, tangents),
            jax.jvp(gradient, primals, tangents),
            jax.grad(along, (0, 1))(*primals),
        )

    assert_trees_close(*map(derivatives, lookups(implementation, bags, mode)), slack=5)


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_hessian(implementation, mode):
    ours, theirs = lookups(implementation, random_bags(3, (2, 0, 3)), mode)
    hessians = [jax.jit(jax.hessian(loss_of(lookup)))(TABLE[:3]) for lookup in (ours, theirs)]
    assert_close(*hessians)


def test_a_sparse_gradient_can_be_differentiated(implementation):
    def penalty(grad, take):
        inner = grad(lambda t: jnp.sin(take(t)).sum())
        return lambda t: jembed.optim.global_norm(inner(t))

    ours = penalty(jembed.grad, lambda t: jembed.embedding(t, IDS, implementation=implementation))
    expected = jax.grad(penalty(jax.grad, lambda t: t[IDS]))(jnp.asarray(TABLE))
    assert_close(jax.jit(jax.grad(ours))(TABLE), expected)


def test_differentiating_a_sparse_gradient_by_its_weights_is_refused():
    def norm(weights):
        loss = lambda t: jembed.embedding_bag(t, IDS, weights=weights).sum()
        return jembed.optim.global_norm(jembed.grad(loss)(TABLE))

    with pytest.raises(NotImplementedError, match=r"jax\.grad"):
        jax.grad(norm)(normal(*IDS.shape))


def test_linear_transpose(implementation):
    bags, cotangent = random_bags(11), normal(6, 4)
    ours, _ = lookups(implementation, bags, "sum")
    (transposed,) = jax.linear_transpose(ours, TABLE)(jnp.asarray(cotangent))
    assert_close(transposed, reference.table_gradient(11, bags, cotangent))


@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("in_axes", [(None, 0), (1, None), (1, 0)])
def test_vmap(implementation, mode, in_axes):
    tables = [normal(11, 4, seed=i * (in_axes[0] is not None)) for i in range(3)]
    all_lengths = [(2, 0, 4), (1, 1, 1), (0, 7, 0)] if in_axes[1] == 0 else [(2, 0, 4)] * 3
    batches = [
        random_bags(11, lengths, seed=lengths[0], weighted=True).with_capacity(8)
        for lengths in all_lengths
    ]
    table = tables[0] if in_axes[0] is None else np.stack(tables, axis=1)
    bags = batches[0] if in_axes[1] is None else jax.tree.map(lambda *a: np.stack(a), *batches)

    def loss(table, bags):
        pooled = jembed.embedding_bag(table, bags, mode=mode, implementation=implementation)
        return jnp.sin(pooled).sum()

    each = [
        jax.jit(jax.value_and_grad(loss_of(lookups(None, b, mode)[1])))(t)
        for t, b in zip(tables, batches, strict=True)
    ]
    values, gradients = map(np.stack, zip(*each, strict=True))
    for value_and_grad in (jax.value_and_grad, jembed.value_and_grad):
        per_example = jax.jit(jax.vmap(value_and_grad(loss), in_axes))(table, bags)
        assert_trees_close(per_example, (values, gradients))

    of_all = jax.jit(jembed.grad(lambda t: jax.vmap(loss, in_axes)(t, bags).sum()))(table)
    assert_trees_close(of_all, gradients.sum(0) if in_axes[0] is None else gradients.swapaxes(0, 1))
    assert isinstance(of_all, SparseGrad) or in_axes[0] is not None


def test_vmap_over_nothing(implementation):
    look_up = functools.partial(jembed.embedding_bag, TABLE, implementation=implementation)
    assert jax.vmap(look_up)(jnp.zeros((0, 3, 2), int)).shape == (0, 3, 4)


def one(pool, table, ids=IDS[0], mode="sum"):
    return jnp.sin(pool(table, ids, mode).astype(jnp.float32)).sum()


def scanned(pool, table, all_ids=IDS, mode="sum", wrap=lambda f: f, **options):
    def body(state, ids):
        return jnp.cos(state + one(pool, table, ids, mode)), state

    last, states = lax.scan(wrap(body), 0.5, all_ids, **options)
    return last + states.sum()


def data_parallel(pool, table, check_vma=True, mode="sum"):
    mesh = Mesh(np.array(jax.devices()[:2]), ("x",), axis_types=(AxisType.Auto,))

    def on_shard(table, ids):
        return lax.psum(one(pool, table, ids, mode), "x")

    options = {"in_specs": (P(), P("x")), "out_specs": P(), "check_vma": check_vma}
    return jax.shard_map(on_shard, mesh=mesh, **options)(table, IDS)


def carried(pool, table):
    def body(table, ids):
        return table * jnp.cos(table), one(pool, table, ids)

    return lax.scan(body, table, IDS)[1].sum()


STAYS_SPARSE = {
    "twice": lambda pool, t: one(pool, t) * one(pool, t, IDS[1]),
    "max and sum": lambda pool, t: one(pool, t, mode="max") * one(pool, t, IDS[1]),
    "max twice": lambda pool, t: one(pool, t, mode="max") * one(pool, t, IDS[1], "max"),
    "jit": lambda pool, t: jax.jit(lambda t: one(pool, t))(t) + one(pool, t, IDS[1]),
    "remat": lambda pool, t: jax.checkpoint(lambda t: one(pool, t))(t),
    "scaled": lambda pool, t: one(pool, 3 * t / 2),
    "reshaped": lambda pool, t: one(pool, t.reshape(22, 2)),
    "vmap": lambda pool, t: jax.vmap(lambda ids: one(pool, t, ids))(IDS).sum(),
    "scan": scanned,
    "scan of max": lambda pool, t: scanned(pool, t, mode="max", reverse=True, unroll=2),
    "scan of remat": lambda pool, t: scanned(pool, t, wrap=jax.checkpoint),
    "scan and more": lambda pool, t: one(pool, t) * scanned(pool, t) * one(pool, t, IDS[2]),
    "scan of scans": lambda pool, t: lax.map(
        lambda ids: scanned(pool, t, ids), IDS[:, :, None]
    ).sum(),
    "fori_loop": lambda pool, t: lax.fori_loop(
        0, 3, lambda i, s: s * one(pool, t, jnp.array(IDS)[i]), 1.0
    ),
    "cond": lambda pool, t: lax.cond(t[0, 0] < 9, lambda: one(pool, t), lambda: 0.0),
    "shard_map": data_parallel,
    "shard_map of max": functools.partial(data_parallel, mode="max"),
    "unchecked shard_map": functools.partial(data_parallel, check_vma=False),
}
GOES_DENSE = {
    "tied": lambda pool, t: jax.nn.logsumexp(pool(t, IDS[0], "sum") @ t.T),
    "penalty": lambda pool, t: one(pool, t) + (t * t).sum(),
    "transformed": lambda pool, t: one(pool, jnp.tanh(t)),
    "two shapes": lambda pool, t: one(pool, t) + one(pool, t.reshape(22, 2)),
    "sum in a branch": lambda pool, t: lax.cond(t[0, 0] < 9, lambda: one(pool, t), t.sum),
    "carried": carried,
    "penalty in scan": lambda pool, t: lax.map(
        lambda i: one(pool, t, i) * (t * t).mean(), IDS
    ).sum(),
}


def dense_pool(table, ids, mode):
    rows = jnp.asarray(table)[ids]
    return rows.sum(axis=-2) if mode == "sum" else rows.max(axis=-2)


@pytest.mark.parametrize("name", [*STAYS_SPARSE, *GOES_DENSE])
def test_programs(implementation, name):
    if "shard_map" in name and len(jax.devices()) < 2:
        pytest.skip("needs two devices")
    program = (STAYS_SPARSE | GOES_DENSE)[name]

    def pool(table, ids, mode):
        return jembed.embedding_bag(table, ids, mode=mode, implementation=implementation)

    expected = jax.jit(jax.value_and_grad(functools.partial(program, dense_pool)))(TABLE)
    ours = functools.partial(program, pool)
    value, gradient = jax.jit(jembed.value_and_grad(ours))(TABLE)
    assert isinstance(gradient, SparseGrad) == (name in STAYS_SPARSE)
    assert_trees_close((value, gradient), expected, slack=3)
    if implementation == "native":
        assert_trees_close(jembed.value_and_grad(ours)(jnp.asarray(TABLE)), expected, slack=3)
        assert_trees_close(jax.jit(jax.value_and_grad(ours))(TABLE), expected, slack=3)


def test_a_cast_stays_sparse(implementation):
    def loss(table):
        rows = jembed.embedding(table.astype(jnp.bfloat16), [1, 1], implementation=implementation)
        return rows.astype(jnp.float32).sum()

    gradient = jembed.grad(loss)(jnp.asarray(TABLE))
    assert (gradient.dtype, gradient.to_dense().dtype) == (jnp.float32, jnp.float32)
    assert_close(gradient.to_dense()[:3, 0], [0, 2, 0])


def test_each_shard_keeps_its_own_values(implementation):
    if len(jax.devices()) < 2:
        pytest.skip("needs two devices")
    mesh = Mesh(np.array(jax.devices()[:2]), ("x",))

    def sharded(function, out_specs):
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("x"), out_specs=out_specs))

    def pool(ids):
        return jembed.embedding_bag(TABLE, ids, implementation=implementation)

    assert_close(sharded(pool, P("x"))(IDS), TABLE[IDS].sum(axis=2))
    with pytest.raises(ValueError, match="replicat"):
        sharded(pool, P())(IDS)

    def step(ids):
        loss = lambda t: lax.psum(
            jembed.embedding(t, ids, implementation=implementation).sum(), "x"
        )
        rule, table = jembed.optim.sgd(1), jnp.asarray(TABLE)
        return rule.apply(table, rule.init(table), jembed.grad(loss)(table))[0]

    assert_close(sharded(step, P())(IDS), TABLE - np.bincount(IDS.ravel(), minlength=11)[:, None])


LARGE = jax.ShapeDtypeStruct((1 << 18, 4), jnp.float32)


def trace_gradient(program):
    pool = lambda table, ids, mode: jembed.embedding_bag(table, ids, mode=mode)
    return jax.eval_shape(jembed.grad(functools.partial(program, pool)), LARGE)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("penalty", "without a lookup"),
        ("transformed", r"computed from the table \(\w+, at .*test_gradients"),
        ("sum in a branch", "a branch of a cond"),
        ("carried", "without a lookup"),
    ],
)
def test_going_dense_on_a_large_table_warns_with_the_reason(name, reason):
    with pytest.warns(jembed.PerformanceWarning, match=reason) as caught:
        trace_gradient(GOES_DENSE[name])
    assert {warning.filename for warning in caught} == {__file__}


def test_tied_weights_are_no_accident():
    assert trace_gradient(GOES_DENSE["tied"]).shape == LARGE.shape


def test_an_export_runs_on_xla():
    def pool(table, bags, **options):
        return jembed.embedding_bag(table, bags, mode="mean", **options)

    bags = random_bags(11)
    flat = lambda table, ids, offsets, **options: pool(table, Bags(ids, offsets), **options)
    exported = jax.export.export(jax.jit(flat))(TABLE, bags.ids, bags.offsets)
    assert "custom_call" not in exported.mlir_module()
    assert_close(exported.call(TABLE, bags.ids, bags.offsets), pool(TABLE, bags))
    strict = jax.jit(functools.partial(flat, out_of_range="error"))
    with pytest.raises(ValueError, match="exported program"):
        jax.export.export(strict)(TABLE, bags.ids, bags.offsets)


def test_an_export_with_any_batch_size():
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2"), np.int32)
    exported = jax.export.export(jax.jit(lambda ids: jembed.embedding_bag(TABLE, ids)))(ids)
    assert_close(exported.call(IDS[0].astype(np.int32)), TABLE[IDS[0]].sum(axis=1))


def test_with_jit_disabled(implementation):
    with jax.disable_jit():
        grad = jembed.grad(lambda t: jembed.embedding(t, [1], implementation=implementation).sum())
        assert_close(grad(TABLE).to_dense()[:3, 0], [0, 1, 0])
