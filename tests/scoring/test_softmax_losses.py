import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from small_blocks import small_blocks  # noqa: F401

import jembed
from jembed import Keys, NegativeSampler, sharding

import reference
from meshes import make_mesh, needs_8_devices, sharded
from support import assert_close, assert_equal, dense, normal

ROWS, WIDTH, PADDING = 101, 4, 7
TABLE, QUERIES, COTANGENTS = normal(ROWS, WIDTH), normal(8, WIDTH), normal(8)
LABELS = np.array([0, 100, PADDING, 50, 50, 80, 95, 23], np.int32)
NEGATIVES = np.array([3, 50, 3, PADDING, 100, 61], np.int32)


def with_gradients(loss, grad=jax.grad):
    """A jitted function that returns the losses, and the gradients of the queries and the table."""

    def total(queries, table, *others):
        losses = loss(queries, table, *others)
        return (losses.reshape(-1) * COTANGENTS).sum(), losses

    def all_three(*arguments):
        gradients, losses = grad(total, (0, 1), has_aux=True)(*arguments)
        return losses, *gradients

    return jax.jit(all_three)


def assert_agree(found, expected, slack=3):
    for own, other in zip(dense(found), expected, strict=True):
        assert_close(own.reshape(other.shape), other, slack=slack)


full = with_gradients(lambda *arrays: jembed.softmax_cross_entropy(*arrays, padding_id=PADDING))


@pytest.mark.parametrize("scale", [1, 200])
def test_the_full_loss_agrees_with_float64(scale):
    table = TABLE.copy()
    table[PADDING] = np.nan
    expected = reference.softmax(QUERIES * scale, TABLE, LABELS, COTANGENTS, padding_id=PADDING)
    assert_agree(full(QUERIES * scale, table, LABELS), expected, slack=3 * scale)


def test_bfloat16_factors_give_float32_losses():
    queries, table = (array.astype(jnp.bfloat16) for array in (QUERIES, TABLE))
    found = full(queries, table, LABELS)
    assert [each.dtype for each in found] == [np.float32, jnp.bfloat16, jnp.bfloat16]
    expected = reference.softmax(queries, table, LABELS, COTANGENTS, padding_id=PADDING)
    assert_close(found[0], expected[0])
    for own, other in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_allclose(own.astype(np.float32), other, 0.02, 0.02)


def test_a_nan_logit_gives_a_nan_loss_and_a_bad_label_a_warning():
    queries, labels = QUERIES.copy(), LABELS.copy()
    queries[0], labels[1] = np.nan, ROWS
    with pytest.warns(jembed.BadIdWarning, match=r"for the labels\) has 101 rows, but ids\[1\]"):
        losses = np.asarray(full(queries, TABLE, labels)[0])
        jax.effects_barrier()
    assert np.isnan(losses[0]) and losses[1] == 0 and np.isfinite(losses[2:]).all()


@pytest.mark.standard_promotion
def test_a_tied_head_with_a_mask_agrees_with_optax():
    tokens, labels = LABELS.reshape(2, 4), LABELS[::-1].reshape(2, 4).copy()
    where = np.arange(8).reshape(2, 4) % 3 > 0
    labels[~where] = -100
    embed, params = jembed.linen.Embed(ROWS, WIDTH), {"params": {"embedding": TABLE}}

    def ours(params):
        module = embed.bind(params)
        states = jnp.where(where[..., None], jnp.tanh(module(tokens)), jnp.nan)
        return module.softmax_cross_entropy(states, labels, where=where).sum()

    def plain(params):
        table = params["params"]["embedding"]
        logits = jnp.tanh(table[tokens]) @ table.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels * where).sum(
            where=where
        )

    found = jax.jit(jembed.value_and_grad(ours))(params)
    jax.tree.map(assert_close, found, jax.jit(jax.value_and_grad(plain))(params))


@needs_8_devices
@pytest.mark.parametrize("checked", [True, False])
def test_the_full_loss_works_for_a_part_of_the_batch_inside_shard_map(checked):
    mesh, table = make_mesh(2, 2), np.concatenate([TABLE, TABLE[:1]])
    where = sharded(sharding.RowWise("y", contiguous=True))

    @jax.shard_map(
        in_specs=(P("x"), P(), P("x")), out_specs=P("x"), axis_names={"x"}, check_vma=checked
    )
    def loss(*arrays):
        return jembed.softmax_cross_entropy(*arrays, placement=where)

    with jax.set_mesh(mesh):
        found = with_gradients(loss)(QUERIES, table, LABELS)
    assert_agree(found, reference.softmax(QUERIES, table, LABELS, COTANGENTS))


@pytest.mark.parametrize("per_query", [False, True])
def test_the_sampled_loss_agrees_with_float64_and_is_sparse(per_query):
    each = np.tile(NEGATIVES, (8, 1))
    if per_query:
        each = (each + np.arange(8, dtype=np.int32)[:, None] * 20) % ROWS
        each[0] = LABELS[0]
    log_q = normal(ROWS)
    log_q[PADDING] = -np.inf

    def loss(queries, table, labels, negatives, log_q):
        return jembed.sampled_softmax_cross_entropy(
            queries, table, labels, negatives, log_q=log_q, padding_id=PADDING
        )

    labels, negatives = LABELS.reshape(2, 4), each.reshape(2, 4, -1) if per_query else NEGATIVES
    found = with_gradients(loss, jembed.grad)(
        QUERIES.reshape(2, 4, -1), TABLE, labels, negatives, (log_q[labels], log_q[negatives])
    )
    assert isinstance(found[2], jembed.SparseGrad)
    assert_agree(found, reference.softmax(QUERIES, TABLE, LABELS, COTANGENTS, each, log_q, PADDING))


@pytest.mark.parametrize("per_query", [False, True])
def test_cosine_logits_agree_with_a_dense_twin(per_query):
    each, log_q, table = np.tile(NEGATIVES, (8, 1)), normal(ROWS), TABLE.copy()
    table[PADDING] = 0
    competes = (each != PADDING) & (each != LABELS[:, None])

    def ours(queries, table, temperature):
        embed = jembed.linen.Embed(ROWS, WIDTH, padding_id=PADDING)
        negatives = each if per_query else NEGATIVES
        losses = embed.bind({"params": {"embedding": table}}).sampled_softmax_cross_entropy(
            queries, LABELS, negatives, log_q=(log_q[LABELS], log_q[negatives]),
            normalize=True, temperature=temperature,
        )  # fmt: skip
        return (losses * COTANGENTS).sum()

    def twin(queries, table, temperature):
        unit = lambda rows: rows / jnp.linalg.norm(rows, axis=1, keepdims=True)
        logits = unit(queries) @ unit(table.at[PADDING].set(1)).T / temperature - log_q[None]
        chosen = jnp.take_along_axis(logits, np.c_[LABELS, each], axis=1)
        losses = -jax.nn.log_softmax(chosen, where=np.c_[np.ones(8, bool), competes])[:, 0]
        return jnp.where(LABELS == PADDING, 0, losses * COTANGENTS).sum()

    arguments = QUERIES, table, np.float32(0.2)
    loss, grads = jax.jit(jembed.value_and_grad(ours, (0, 1, 2)))(*arguments)
    assert isinstance(grads[1], jembed.SparseGrad)
    expected = jax.jit(jax.value_and_grad(twin, (0, 1, 2)))(*arguments)
    assert_agree((loss, *grads), (expected[0], *expected[1]), slack=10)


def test_what_is_never_drawn_is_left_out():
    log_q = normal(ROWS)
    log_q[[61, LABELS[0]]] = -np.inf

    def loss(queries, table):
        corrections = log_q[LABELS], log_q[NEGATIVES]
        return jembed.sampled_softmax_cross_entropy(
            queries, table, LABELS, NEGATIVES, log_q=corrections, padding_id=PADDING
        )

    labels, each = np.r_[PADDING, LABELS[1:]], np.tile(NEGATIVES[:-1], (8, 1))
    expected = reference.softmax(QUERIES, TABLE, labels, COTANGENTS, each, log_q, PADDING)
    assert_agree(with_gradients(loss, jembed.grad)(QUERIES, TABLE), expected)


def test_where_is_the_ignore_index_of_pytorch():
    table, queries, labels = np.array([[2.0], [0], [0]]), np.ones((2, 1)), np.array([1, 0])
    losses = jembed.softmax_cross_entropy(queries, table, labels, where=labels != 0)
    assert_close(losses, [np.log(np.exp(2) + 2), 0])


def test_counts_are_not_taken_in_another_order_than_their_index():
    counts = pd.Series([2, 2, 2, 0]).value_counts()
    with pytest.raises(ValueError, match="reindex"):
        NegativeSampler.from_counts(counts)
    sampler = NegativeSampler.from_counts(counts.reindex(range(3), fill_value=0))
    assert_close(np.exp(sampler.in_batch([0, 2])[1][0]), [0.25, 0.75])


def test_a_key_without_a_row_is_padding_in_an_evaluation():
    placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=16))
    embed = jembed.Embed(None, WIDTH, placement=placement, rngs=nnx.Rngs(0))
    known = np.delete(np.arange(ROWS), PADDING)
    embed.write(known, TABLE[known])
    (ids,) = jembed.prefetch([(Keys(LABELS), Keys(NEGATIVES))], embed, train=False)
    each = np.tile(NEGATIVES, (8, 1))
    expected = reference.softmax(QUERIES, TABLE, LABELS, COTANGENTS, each, None, PADDING)
    assert_close(embed.sampled_softmax_cross_entropy(QUERIES, *ids), expected[0])
    with pytest.raises(TypeError, match=r"offloaded.*Use sampled_softmax_cross_entropy"):
        embed.softmax_cross_entropy(QUERIES, ids[0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": LABELS + 1}, IndexError, r"labels\) has 101 rows, but ids\[1\] is 101"),
        ({"negatives": [5, -1]}, IndexError, r"negatives\) has 101 rows, but ids\[1\] is -1"),
        ({"labels": LABELS[:, None]}, ValueError, r"need \(8,\): one id for each query"),
        ({"labels": LABELS * 1.0}, TypeError, "must be integers"),
        ({"where": np.ones(8)}, ValueError, r"must be bool\[8\]"),
        ({"queries": QUERIES[:, :3]}, ValueError, "are 4 wide"),
        ({"negatives": np.zeros((2, 3), int)}, ValueError, r"or \[8, samples\] for each"),
        ({"negatives": jembed.Bags.from_lists([[1]])}, TypeError, "negatives are Bags"),
        ({"temperature": 0}, ValueError, "one positive number"),
        ({"log_q": np.zeros(2)}, TypeError, "log_q must be a pair"),
        ({"log_q": (np.zeros(6), np.zeros(8))}, ValueError, r"\(6,\) for the labels"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    arguments = {"queries": QUERIES, "table": TABLE, "labels": LABELS, "negatives": NEGATIVES}
    with pytest.raises(error, match=message):
        jembed.sampled_softmax_cross_entropy(**arguments | change)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("counts", [None, [0, 16, 1, 0, 81, 0]])
def test_a_sampler_draws_as_often_as_it_says(counts, on_host):
    sampler = NegativeSampler.from_counts(counts, power=0.25) if counts else NegativeSampler(6)
    shares = np.array([0, 2, 1, 0, 3, 0]) / 6 if counts else np.full(6, 1 / 6)
    draw = lambda sampler, key: sampler.draw(key, np.arange(6), 5000, per_query=True)
    if on_host:
        negatives, log_q = draw(sampler, np.random.default_rng(0))
        with pytest.raises(TypeError, match="the same negatives for every step"):
            jax.jit(lambda labels: sampler.draw(np.random.default_rng(0), labels, 1))(LABELS)
    else:
        negatives, log_q = jax.jit(draw)(sampler, jax.random.key(0))
    drawn = np.bincount(np.ravel(negatives), minlength=6) / 30000
    np.testing.assert_allclose(drawn, shares, 0.05)
    assert_close(np.exp(log_q[0]), np.maximum(shares, 1 / 6))
    assert_close(np.exp(log_q[1]), shares[negatives])


def test_a_rare_row_among_millions_keeps_its_probability():
    counts = np.r_[np.full(2_000_000, 50.0), 1]
    negatives, (log_q, _) = NegativeSampler.from_counts(counts).in_batch([[0], [2_000_000]])
    assert_equal(negatives, [0, 2_000_000])
    np.testing.assert_allclose(np.exp(log_q[:, 0]), np.array([50, 1]) / counts.sum(), 0.1)


@pytest.mark.parametrize("counts", [[], [0, 0], [1, -1], [1, np.nan], [[1]]])
def test_counts_that_are_no_distribution_are_refused(counts):
    with pytest.raises(ValueError, match="count"):
        NegativeSampler.from_counts(counts)
