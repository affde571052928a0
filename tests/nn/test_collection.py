import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jembed
from jembed import Bags, Table, optim

import reference
from support import (
    assert_close,
    assert_equal,
    assert_trees_close,
    f64,
    kernel_calls,
    normal,
    on_cpu_only,
    random_bags,
    snapshot,
)

FEATURE_TABLES = {"items": "movie", "b": "genre", "a": "movie", "recent": "movie"}


def make(placement=None, **options):
    tables = {
        "movie": Table(9, 4, mode="mean", placement=placement, **options),
        "genre": Table(5, 3, mode="max", placement=placement, padding_id=0),
        "tag": Table(6, 4, mode="sqrtn", placement=placement, padding_id=-1),
        "word": Table(7, 4, mode=None, placement=placement),
        "city": Table(4, 4, placement=placement),
        "half": Table(3, 4, placement=placement, param_dtype=jnp.bfloat16, dtype=jnp.float32),
    }
    return jembed.EmbeddingCollection(
        tables, FEATURE_TABLES, feature_modes={"recent": None}, rngs=nnx.Rngs(0)
    )


BATCH = {
    "word": np.array([[6, 0, 1], [2, 2, 5]]),
    "items": random_bags(9, weighted=True),
    "b": random_bags(5, (2, 4, 0)),
    "a": np.array([[8, 0], [3, 3], [1, 2], [4, 5]]),
    "recent": random_bags(9, (2, 1), weighted=True),
    "tag": np.array([[[5, -1, 2]], [[-1, -1, -1]]]),
    "city": np.array([3, 0, 3]),
    "half": Bags.from_lists([[0, 2]]),
}


def separately(tables, batch, implementation="xla"):
    """The functions have been held against NumPy."""

    def pool(table, feature, **options):
        return jembed.embedding_bag(
            tables[table], feature, implementation=implementation, **options
        )

    return {
        "items": pool("movie", batch["items"], mode="mean"),
        "b": pool("genre", batch["b"], mode="max", padding_id=0),
        "a": pool("movie", batch["a"], mode="mean"),
        "recent": jembed.embedding(tables["movie"], batch["recent"]),
        "tag": pool("tag", batch["tag"], mode="sqrtn", padding_id=-1),
        "word": jnp.asarray(tables["word"])[batch["word"]],
        "city": jnp.asarray(tables["city"])[batch["city"]],
        "half": pool("half", batch["half"], dtype=jnp.float32),
    }


def arrays_of(collection):
    return {name: table.embedding for name, table in collection.tables.items()}


call = nnx.jit(
    lambda collection, batch, concat=False: collection(batch, concat=concat), static_argnums=2
)


def test_features_of_every_kind(placement):
    collection = make(placement)
    expected = separately(arrays_of(collection), BATCH)
    assert list(collection(BATCH)) == list(expected)
    for results in (
        collection(BATCH),
        call(collection, BATCH),
        call(collection, collection.pack(BATCH)),
        call(collection, collection.pack(BATCH, round_capacity=True)),
    ):
        assert results.keys() == expected.keys()
        for name, result in results.items():
            assert result.dtype == jnp.float32
            assert_close(result, expected[name])
    assert list(collection({"b": BATCH["b"]})) == ["b"]
    assert collection({}) == {}


def test_empty_features(placement):
    collection = make(placement)
    batch = {
        "items": Bags.from_lists([[], []]),
        "a": np.zeros((0, 3), int),
        "tag": np.zeros((2, 0), int),
    }
    for results in (collection(batch), call(collection, batch)):
        assert [results[name].shape for name in batch] == [(2, 4), (0, 4), (2, 4)]
        assert not any(result.any() for result in results.values())


def test_concat_has_one_order_inside_and_outside_jit(placement):
    collection = make(placement)
    batch = {
        name: np.array([[1, 2], [2, 0]]) for name in ("half", "a", "city", "b", "items", "tag")
    }
    each = collection(batch)
    expected = np.concatenate([each[n] for n in ("items", "b", "a", "tag", "city", "half")], axis=1)
    assert_equal(collection(batch, concat=True), expected)
    assert_close(call(collection, batch, True), expected)
    assert_close(call(collection, collection.pack(batch), True), expected)
    with pytest.raises(ValueError, match=r"feature 'items' has \(6,\) and 'b' has \(3,\)"):
        collection(BATCH, concat=True)


def test_initial_values_are_those_of_separate_modules():
    rngs = nnx.Rngs(0)
    for table in make().tables.values():
        options = {"param_dtype": table.embedding.dtype, "rngs": rngs}
        expected = nnx.Embed(table.num_embeddings, table.features, **options)
        assert_equal(table.embedding, expected.embedding[...])


def loss_of(results):
    return sum(jnp.sin(result).sum() for result in results.values())


@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_a_rule_for_each_table_of_a_stack(placement, clip_norm):
    model = nnx.Dict(features=make(placement))
    rules = {
        "movie": optim.rowwise_adagrad(0.1, eps=1),
        "genre": optim.sgd(0.2),
        "tag": optim.frozen(),
        "word": optim.from_optax(optax.sgd(0.3, 0.5)),
        "city": optim.adam(0.1, eps=1),
        "half": optim.sgd(0.2, stochastic_rounding=False),
    }
    sparse = {**rules}
    sparse["features.word"] = sparse.pop("word")
    sparse[model.features.tables["city"]] = sparse.pop("city")
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=sparse, clip_norm=clip_norm)
    slots = jax.tree.leaves(optimizer.table_states["features.city"].slots)
    assert [slot.shape for slot in slots] == [(4, 4)] * 2

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, batch):
        optimizer.update(model, jembed.grad(lambda m: loss_of(m.features(batch)))(model))

    @jax.jit
    def expected_step(tables, states):
        grads = jembed.grad(lambda t: loss_of(separately({**t, "word": tables["word"]}, BATCH)))(
            tables
        )
        grads["word"] = jembed.grad(lambda t: jnp.sin(jembed.embedding(t, BATCH["word"])).sum())(
            tables["word"]
        )
        grads["tag"] *= 0
        grads = optim.clip_by_global_norm(grads, clip_norm or np.inf)
        stepped = {
            name: rules[name].apply(tables[name], states[name], grads[name]) for name in rules
        }
        return [{name: pair[i] for name, pair in stepped.items()} for i in (0, 1)]

    tables = arrays_of(make())
    states = {name: rules[name].init(table) for name, table in tables.items()}
    for batch in (BATCH, model.features.pack(BATCH)):
        step(model, optimizer, batch)
        tables, states = expected_step(tables, states)
    for name, table in arrays_of(model.features).items():
        assert_close(table, tables[name])


def test_features_that_share_a_table_make_one_step(placement):
    tables = {"other": Table(2, 3, placement=placement), "shared": Table(6, 3, placement=placement)}
    model = jembed.EmbeddingCollection(tables, {"x": "shared", "y": "shared"}, rngs=nnx.Rngs(0))
    before, cotangent = f64(model.tables["shared"].embedding), normal(3, 3)
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=optim.adagrad(0.1, eps=1))

    def loss(model):
        results = model({"x": [[1, 2], [2, 2]], "y": [[2, 4, 1]]})
        return (jnp.concatenate([results["x"], results["y"]]) * cotangent).sum()

    optimizer.update(model, jembed.grad(loss)(model))
    batch = Bags.from_lists([[1, 2], [2, 2], [2, 4, 1]]), cotangent
    expected = reference.train(reference.adagrad, before, [batch], 0.1, eps=1)
    assert_close(model.tables["shared"].embedding, expected)


def test_a_bad_id_never_reaches_the_next_table(placement):
    collection, batch = make(placement), {"a": np.array([[9, 1]]), "word": np.array([-1])}
    message = r"table 'movie' \(feature 'a'\) has 9 rows, but ids\[(0|0, 0)\] is 9"
    for eager in (collection, collection.pack):
        with pytest.raises(IndexError, match=message):
            eager(batch)
    with pytest.warns(jembed.BadIdWarning) as caught:
        results = jax.block_until_ready(call(collection, batch))
    # Pooled and unpooled features are looked up apart, and so report in any order.
    assert sorted("ids[0] is 9" in str(warning.message) for warning in caught) == [False, True]
    assert_equal(results["a"], collection.tables["movie"].read([1]))
    assert not results["word"].any()

    skipping = make(placement, out_of_range="skip")
    assert_equal(call(skipping, skipping.pack({"a": batch["a"]}))["a"], results["a"])
    with warnings.catch_warnings(), pytest.raises(jax.errors.JaxRuntimeError, match=message):
        warnings.filterwarnings("ignore", "table 'word'")  # The suite would make it an error too.
        jax.block_until_ready(call(make(placement, out_of_range="error"), batch))


def test_bad_offsets_stay_within_their_feature(placement):
    collection = make(placement)
    with pytest.warns(jembed.BadIdWarning, match=r"feature 'items'.*offsets\[2\] is 4"):
        results = call(collection, {"items": Bags([1, 2], [0, 1, 4]), "a": np.array([[3], [4]])})
        jax.block_until_ready(results)
    rows = collection.tables["movie"].embedding
    assert_equal(results["items"], [rows[1], 0 * rows[1]])
    assert_equal(results["a"], rows[3:5])


def test_packing_stays_on_the_host_and_can_share_a_compilation():
    collection = make()
    batches = [
        {"items": Bags.from_lists([[1] * n, [2]]), "a": np.ones((2, n), int)} for n in (1, 9)
    ]
    packed = [collection.pack(batch, round_capacity=True) for batch in batches]
    assert jax.tree.structure(packed[0]) == jax.tree.structure(packed[1])
    for first, second in zip(*map(jax.tree.leaves, packed), strict=True):
        assert isinstance(first, np.ndarray)
        assert first.shape == second.shape


@on_cpu_only
@pytest.mark.parametrize("packed", [False, True])
def test_kernel_calls_do_not_grow_with_the_tables(packed):
    def step(model, optimizer, batch):
        loss = lambda model: jnp.sin(model(batch, concat=True)).sum()
        optimizer.update(model, jembed.grad(loss)(model))

    def lower(count):
        tables = {f"t{i}": Table(5 + i % 2, 4, mode=("sum", "mean")[i < 3]) for i in range(count)}
        model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=optim.adagrad(0.1))
        batch = dict.fromkeys(tables, np.ones((2, 3), np.int32))
        return nnx.jit(step).lower(model, optimizer, model.pack(batch) if packed else batch)

    few, many = lower(10), lower(200)
    assert kernel_calls(few) == kernel_calls(many) == (5 if packed else 7)  # A join for each mode.
    if packed:
        assert len(few.as_text().splitlines()) == len(many.as_text().splitlines())


def test_mistakes_are_named():
    collection, rngs = make(), nnx.Rngs(0)
    before = snapshot(collection)
    with pytest.raises(KeyError, match=r"feature 'itms', but .* 'items', 'b'"):
        collection({"itms": [1]})
    with pytest.raises(TypeError, match="in feature 'a', ids must be integers"):
        collection({"a": [0.5]})
    with pytest.raises(KeyError, match="feature 'x' names the table 'y'"):
        jembed.EmbeddingCollection({"z": Table(2, 2)}, {"x": "y"}, rngs=rngs)
    with pytest.raises(TypeError, match=r"must map strings to jembed\.Table"):
        jembed.EmbeddingCollection({"z": (2, 2)}, rngs=rngs)
    other = jembed.EmbeddingCollection({"a": Table(2, 2)}, rngs=rngs)
    with pytest.raises(ValueError, match="packed by a collection with other tables"):
        collection(other.pack({"a": [1]}))
    with pytest.raises(ValueError, match="stored together"):
        jembed.Optimizer(collection, optax.sgd(1), sparse={"tag": None, ...: optim.sgd(1)})
    assert snapshot(collection) == before


def test_linens_initial_values_are_those_of_nnx_with_its_key_however_tables_are_stacked():
    class Keyed(nn.Module):
        @nn.compact
        def __call__(self):
            return self.make_rng("params")

    tables = {"a": Table(3, 2), "b": Table(4, 5), "c": Table(2, 2)}
    key = Keyed().apply({}, rngs={"params": jax.random.key(0)})
    expected = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(params=key))
    variables = jembed.linen.EmbeddingCollection(tables).init(jax.random.key(0), {"a": [0]})
    for stack, param in zip(jax.tree.leaves(variables), expected.stacks, strict=True):
        assert_equal(stack, param[...])


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_features_that_the_kernel_writes_side_by_side(placement, mode):
    tables = {name: jembed.Table(9, 5, mode=mode, placement=placement) for name in "abc"}
    model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    packed = model.pack({n: random_bags(9, seed=i, weighted=True) for i, n in enumerate(tables)})

    def everything(look_up):
        with_grad = jax.value_and_grad(lambda m: (look_up(m) * normal(6, 15)).sum())
        stacked = jax.tree.map(lambda array: jnp.stack([array, -array]), model)
        return jax.jit(lambda: (with_grad(model), jax.vmap(look_up)(stacked)))()

    expected = everything(lambda m: jnp.concatenate([*m(packed).values()], axis=1))
    assert_trees_close(everything(lambda m: m(packed, concat=True)), expected)


@pytest.mark.parametrize("policy", ["error", "skip"])
def test_int64_ids_are_packed_as_int32_ones_and_never_wrap_around(policy):
    tables = {name: Table(9, 2, padding_id=-1, out_of_range=policy) for name in "ab"}
    model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    ids = np.array([[0, 8, 5], [-1, 3, 9 if policy == "skip" else 2]], np.int64)
    wide, narrow = (model.pack({"a": x[:, 0], "b": x[:, ::-1]}) for x in (ids, np.int32(ids)))
    assert snapshot(wide) == snapshot(narrow)
    assert jax.tree.structure(wide) == jax.tree.structure(narrow)
    with pytest.raises((IndexError, ValueError), match=r"4,?294,?967,?299"):
        model.pack({"a": ids[:, 0], "b": np.array([1, 2**32 + 3])})


def test_packing_on_the_host_leaves_out_what_packing_under_jit_does():
    tables = {
        name: Table(9, 2, padding_id=padding_id, out_of_range="skip")
        for name, padding_id in (("plain", None), ("row", 3), ("outside", -1))
    }
    model, rng = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    under_jit = jax.jit(lambda features: model(features))
    odd_ids, odd_offsets = (
        [-1, 9, -(2**31), 2**31 - 1],
        [[0, 3, 5], [0, 7, 2], [1, 2, 8], [0, 4, 9]],
    )
    for _ in range(40):
        features = {}
        for name in tables:
            ids, offsets = rng.integers(9, size=8), [0, 3, 8]
            if rng.random() < 0.5:
                ids[rng.integers(8)], offsets = rng.choice(odd_ids), rng.choice(odd_offsets)
            features[name] = jembed.Bags(ids, offsets)
        assert_trees_close(under_jit(model.pack(features)), under_jit(features))


@pytest.mark.parametrize("policy", ["warn", "skip"])
def test_traced_features_of_every_form_are_like_packed_ones(placement, policy):
    options = {"placement": placement, "out_of_range": policy}
    tables = {
        "ragged": Table(7, 4, padding_id=2, **options),
        "even": Table(5, 4, **options),
        "empty": Table(6, 4, **options),
        "each": Table(9, 4, mode=None, padding_id=-1, **options),
        "on_host": Table(4, 4, **options),
    }
    model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    traced = {
        "ragged": Bags([6, 2, 0, 99, -5], [0, 0, 3], [1, 2, 3, np.nan, np.nan]),
        "even": np.array([[4, 0], [1, 1]]),
        "empty": np.zeros((2, 0), np.int32),
        "each": Bags([8, -1, 3, 77], [0, 1, 3]),
    }
    on_host = {"on_host": Bags([3, 1, 50], [0, 1, 2])}
    look_up = jax.jit(lambda model, batch: model(batch | on_host))
    expected = model(model.pack(traced | on_host))
    jax.tree.map(assert_equal, dict(look_up(model, traced)), dict(expected))

    # The row after a table's last is its neighbour's, and must not be read.
    traced["even"] = np.array([[4, 5], [1, 1]])
    warns = pytest.warns(jembed.BadIdWarning, match="table 'even'")
    with warns if policy == "warn" else contextlib.nullcontext():
        rows = jax.block_until_ready(look_up(model, traced))
    assert_equal(rows["even"][0], model.tables["even"].read(4))


@on_cpu_only
def test_an_export_of_the_native_kernels_needs_only_the_documented_calls():
    tables = {"a": Table(7, 4, placement=jembed.Placement(implementation="native"))}
    model, ids = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0)), np.int32([[1, 2]])
    allowed = map(jax.export.DisabledSafetyCheck.custom_call, ("jembed_pool", "jembed_locate"))
    look_up = jax.jit(lambda ids: model({"a": ids})["a"])
    assert_equal(
        jax.export.export(look_up, disabled_checks=[*allowed])(ids).call(ids), look_up(ids)
    )
