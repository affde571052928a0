"""The full softmax loss with a language model's options."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from small_blocks import small_blocks  # noqa: F401

import jembed
from jembed import sharding
from jembed._scoring import _blocked_loss

from meshes import make_mesh, needs_8_devices, put, sharded
from support import assert_close, f64, normal

ROWS, WIDTH = 100, 4
TABLE, QUERIES, BIAS, COTANGENTS = normal(ROWS, WIDTH), normal(8, WIDTH), normal(ROWS), normal(8)
LABELS = np.array([0, 99, 7, 50, 50, 80, 95, 23], np.int32)
OPTIONS = {"soft_cap": 3.0, "z_loss": 0.1, "label_smoothing": 0.2}


def in_float64(queries=QUERIES, table=TABLE, bias=BIAS, labels=LABELS, cotangents=COTANGENTS):
    """The losses under OPTIONS, and the gradients of the first three arguments."""
    queries, table, bias = map(f64, (queries, table, bias))
    cap, z_loss, smoothing = OPTIONS.values()
    logits = cap * np.tanh((queries @ table.T + bias) / cap)
    lse = np.logaddexp.reduce(logits, axis=1, keepdims=True)
    target = (1 - smoothing) * np.eye(len(table))[labels] + smoothing / len(table)
    losses = (lse + z_loss * lse**2)[:, 0] - (target * logits).sum(axis=1)
    slopes = np.exp(logits - lse) * (1 + 2 * z_loss * lse) - target
    slopes *= cotangents[:, None] * (1 - (logits / cap) ** 2)
    return losses, slopes @ table, slopes.T @ queries, slopes.sum(axis=0)


def head(queries, table, bias, labels, **options):
    return jembed.softmax_cross_entropy(queries, table, labels, bias=bias, **OPTIONS | options)


def with_gradients(loss, *arrays, labels=LABELS):
    @jax.jit
    def run(arrays, labels, cotangents):
        losses, backward = jax.vjp(lambda *arrays: loss(*arrays, labels), *arrays)
        return losses, *backward(cotangents + 0 * losses)

    return run(arrays or (QUERIES, TABLE, BIAS), labels, COTANGENTS)


def assert_agree(found, expected):
    for own, other in zip(found, expected, strict=True):
        assert_close(own, other, slack=3)


@pytest.mark.large
@pytest.mark.parametrize("chosen", [(), *((name,) for name in OPTIONS), tuple(OPTIONS)])
def test_it_agrees_with_pytorch(chosen):
    torch = pytest.importorskip("torch")
    options, labels = {name: OPTIONS[name] for name in chosen}, np.r_[-100, LABELS[1:]]
    arrays = [torch.tensor(f64(each), requires_grad=True) for each in (QUERIES, TABLE, BIAS)]
    logits = torch.nn.functional.linear(*arrays)
    if cap := options.get("soft_cap"):
        logits = cap * torch.tanh(logits / cap)
    losses = torch.nn.functional.cross_entropy(
        logits, torch.tensor(labels, dtype=torch.int64),
        reduction="none", label_smoothing=options.get("label_smoothing", 0.0),
    )  # fmt: skip
    losses = losses + options.get("z_loss", 0) * logits.logsumexp(1) ** 2 * torch.tensor(
        labels >= 0
    )
    losses.backward(torch.tensor(f64(COTANGENTS)))

    def ours(queries, table, bias, labels):
        return jembed.softmax_cross_entropy(
            queries, table, labels, where=labels != -100, bias=bias, **options
        )

    expected = losses.detach().numpy(), *(each.grad.numpy() for each in arrays)
    assert_agree(with_gradients(ours, labels=labels), expected)


@pytest.mark.parametrize("keeps_logits", [False, True])
def test_the_padding_row_takes_no_part(keeps_logits, monkeypatch):
    monkeypatch.setattr(_blocked_loss, "_keeps_logits", lambda *_: keeps_logits)
    table, bias, counts = TABLE.copy(), BIAS.copy(), LABELS != 7
    table[7] = bias[7] = np.nan
    loss = functools.partial(head, padding_id=7, name=f"traced anew for {keeps_logits}")
    losses, of_queries, of_table, of_bias = with_gradients(loss, QUERIES, table, bias)
    others = (np.delete(each, 7, axis=0) for each in (TABLE, BIAS))
    expected = in_float64(QUERIES, *others, LABELS - (LABELS > 7), COTANGENTS * counts)
    assert_agree((losses, of_queries), (expected[0] * counts, expected[1]))
    assert_agree((of_table, of_bias), (np.insert(each, 7, 0, axis=0) for each in expected[2:]))


def test_a_bias_of_minus_infinity_leaves_a_row_out():
    bias, labels = np.where(np.arange(ROWS) < 60, -np.inf, 0).astype("f4"), LABELS % 40
    masked = lambda queries, labels: jembed.softmax_cross_entropy(queries, TABLE, labels, bias=bias)
    cut = lambda queries, labels: jembed.softmax_cross_entropy(queries, TABLE[60:], labels)
    assert_agree(
        with_gradients(masked, QUERIES, labels=labels + 60),
        with_gradients(cut, QUERIES, labels=labels),
    )


@pytest.mark.parametrize(("dtype", "is_linen"), [(jnp.bfloat16, False), (jnp.float16, True)])
def test_a_module_multiplies_in_its_dtype(dtype, is_linen):
    embed = jembed.Embed(ROWS, WIDTH, dtype=dtype, embedding_init=TABLE, rngs=nnx.Rngs(0))

    def loss(queries, table, bias, labels):
        module = jax.tree.map(lambda _: table, embed)
        if is_linen:
            module = jembed.linen.Embed(ROWS, WIDTH, dtype).bind({"params": {"embedding": table}})
        return module.softmax_cross_entropy(queries, labels, bias=bias, **OPTIONS)

    found, expected = with_gradients(loss), in_float64(QUERIES.astype(dtype), TABLE.astype(dtype))
    assert {each.dtype for each in found} == {np.dtype("f4")}
    assert_agree((found[0], found[3]), (expected[0], expected[3]))
    for own, other in zip(found[1:3], expected[1:3], strict=True):
        np.testing.assert_allclose(own, other, 0.02, 0.02)


@needs_8_devices
@pytest.mark.large
def test_a_tied_gradient_can_be_mapped_and_differentiated():
    scheme = sharding.RowWise("x", exchange="all_to_all")

    def size_of_gradient(grad, look_up, table, tokens):
        loss = lambda table: jnp.tanh(look_up(table, tokens) @ table.T).sum()
        return jnp.square(grad(loss)(table)).sum()

    def second(grad, look_up):
        both = jax.value_and_grad(functools.partial(size_of_gradient, grad, look_up))
        first = jax.vmap(functools.partial(size_of_gradient, grad, look_up), (None, 0))
        batches = np.stack([LABELS, LABELS // 2])
        return jax.jit(lambda table: (*both(table, LABELS), first(table, batches)))(TABLE / 4)

    expected = second(jax.grad, lambda table, tokens: table[tokens])
    with jax.set_mesh(make_mesh(4)):
        found = second(jembed.grad, functools.partial(jembed.embedding, placement=sharded(scheme)))
    for own, other in zip(found, expected, strict=True):
        assert_close(own, other, slack=100)


def test_a_table_of_a_collection_multiplies_in_its_dtype():
    tables = {"other": jembed.Table(5, WIDTH)}
    tables["word"] = jembed.Table(ROWS, WIDTH, dtype=jnp.bfloat16, embedding_init=TABLE)
    word = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0)).tables["word"]
    expected = in_float64(QUERIES.astype(jnp.bfloat16), TABLE.astype(jnp.bfloat16))[0]
    assert_close(word.softmax_cross_entropy(QUERIES, LABELS, bias=BIAS, **OPTIONS), expected)


def test_a_frozen_table_trains_the_queries_and_the_bias():
    frozen = jembed.quantize(
        jembed.Embed(ROWS, WIDTH, embedding_init=TABLE, rngs=nnx.Rngs(0)), "int8"
    )

    def loss(queries, bias, labels):
        return frozen.softmax_cross_entropy(queries, labels, bias=bias, **OPTIONS)

    losses, of_queries, _, of_bias = in_float64(table=frozen.read(np.arange(ROWS)))
    assert_agree(with_gradients(loss, QUERIES, BIAS), (losses, of_queries, of_bias))


@needs_8_devices
@pytest.mark.parametrize(
    ("explicit", "scheme"),
    [
        (False, sharding.RowWise("x")),
        pytest.param(True, sharding.Grid("x", "y"), marks=pytest.mark.large),
    ],
)
def test_a_sharded_tied_table_gives_the_same(explicit, scheme):
    mesh, table, bias = make_mesh(3, 2, explicit=explicit), TABLE, BIAS  # The rows do not divide.
    tokens, labels = LABELS[:6], LABELS[2:]

    def loss(embed, bias, tokens, labels):
        return embed.softmax_cross_entropy(embed(tokens), labels, bias=bias, **OPTIONS).sum()

    with jax.set_mesh(mesh):
        where = {"embedding_init": table, "placement": sharded(scheme)}
        embed = jembed.Embed(ROWS, WIDTH, **where, rngs=nnx.Rngs(0))
        arguments = embed, put(bias, mesh, "y"), *put((tokens, labels), mesh, "x")
        total, (grads, of_bias) = jax.jit(jembed.value_and_grad(loss, (0, 1)))(*arguments)
        found = total, grads["embedding"][...], of_bias
    losses, of_queries, of_table, of_bias = in_float64(
        table[tokens], table, bias, labels, np.ones(6)
    )
    np.add.at(of_table, tokens, of_queries)
    assert_agree(found, (losses.sum(), of_table, of_bias))


BY_ROWS, GRID = sharding.RowWise("x", contiguous=True), sharding.Grid("x", "y", contiguous=True)


@needs_8_devices
@pytest.mark.parametrize(
    ("scheme", "batch", "bias", "manual", "checked"),
    [
        (BY_ROWS, ("x", "y"), "x", "xy", True),
        (BY_ROWS, "y", None, "xy", False),
        (GRID, "y", None, "xy", True),
        *(
            pytest.param(*case, marks=pytest.mark.large)
            for case in [
                (BY_ROWS, "y", "x", "xy", True),
                (GRID, ("x", "y"), "x", "xy", False),
                (GRID, "x", None, "x", True),
                (GRID, "y", None, "y", False),
            ]
        ),
    ],
)
def test_it_takes_a_shard_inside_shard_map(scheme, batch, bias, manual, checked):
    table = P(*(axis if axis in manual else None for axis in ("xy" if scheme is GRID else "x")))
    mapped = jax.shard_map(
        functools.partial(head, placement=sharded(scheme)),
        in_specs=(P(batch), table, P(bias), P(batch)), out_specs=P(batch),
        axis_names=set(manual), check_vma=checked,
    )  # fmt: skip
    with jax.set_mesh(make_mesh(2, 2)):
        assert_agree(with_gradients(mapped), in_float64())


@needs_8_devices
@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.large
def test_a_tied_gradient_can_be_taken_inside_shard_map(checked):
    where = {"placement": sharded(BY_ROWS)}

    def loss(table, bias, tokens, labels):
        return head(jembed.embedding(table, tokens, **where), table, bias, labels, **where).sum()

    @jax.shard_map(in_specs=P("x"), out_specs=P("x"), check_vma=checked)
    def gradients(*arrays):
        return jembed.grad(loss, (0, 1))(*arrays)

    with jax.set_mesh(make_mesh(4)):
        found = jax.jit(gradients)(TABLE, BIAS, LABELS[::-1], LABELS)
    _, of_queries, of_table, of_bias = in_float64(TABLE[LABELS[::-1]], cotangents=np.ones(8))
    np.add.at(of_table, LABELS[::-1], of_queries)
    assert_agree(found, (of_table, of_bias))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bias": BIAS[1:]}, ValueError, r"\(99,\), but the table has 100 rows"),
        ({"bias": BIAS[None]}, ValueError, r"an array of the shape \(100,\)"),
        ({"bias": np.arange(ROWS)}, TypeError, "bias must hold floats"),
        ({"soft_cap": 0}, ValueError, "or None for no cap"),
        ({"soft_cap": np.inf}, ValueError, "soft_cap is inf"),
        ({"soft_cap": True}, TypeError, "soft_cap must be a Python number"),
        ({"z_loss": -1}, ValueError, "z_loss is -1"),
        ({"z_loss": None}, TypeError, "z_loss must be a Python number"),
        ({"label_smoothing": 1.5}, ValueError, "from 0 to 1"),
        ({"label_smoothing": np.nan}, ValueError, "from 0 to 1"),
        ({"label_smoothing": 0.1, "bias": BIAS - np.inf}, ValueError, "would be infinite"),
    ],
)
def test_bad_options_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        jembed.softmax_cross_entropy(QUERIES, TABLE, LABELS, **change)


def test_a_traced_option_is_refused():
    with pytest.raises(TypeError, match=r"z_loss is traced.*make it static"):
        jax.jit(head)(QUERIES, TABLE, BIAS, LABELS, z_loss=0.1)
