import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jembed
from jembed import Placement

from support import assert_equal, normal, on_cpu_only, snapshot

initializers = jax.nn.initializers


def doubled(arrays, dtype=None, inexact=True):
    return [2 * array.astype(dtype) for array in arrays]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": jnp.bfloat16},
        {"param_dtype": jnp.float16},
        {"param_dtype": jnp.bfloat16, "dtype": jnp.float32},
        {"embedding_init": initializers.glorot_uniform(), "embedding_metadata": {"tag": "a"}},
        {"embedding_init": nnx.with_metadata(initializers.normal(), tag="b")},
        {"promote_dtype": doubled},
    ],
)
def test_embed_replaces_flax_embed(placement, options):
    def model(embed, **more):
        rngs = nnx.Rngs(7)
        return nnx.Dict(
            embed=embed(9, 5, rngs=rngs, **options, **more), head=nnx.Linear(5, 2, rngs=rngs)
        )

    ours, theirs = model(jembed.Embed, placement=placement), model(nnx.Embed)
    paths = [
        [path for path, _ in nnx.to_flat_state(nnx.state(m, nnx.Param))] for m in (ours, theirs)
    ]
    assert paths[0] == paths[1]
    assert snapshot(ours) == snapshot(theirs)
    assert ours.embed.embedding.get_metadata() == theirs.embed.embedding.get_metadata()
    ids, query = jnp.array([[8, 0], [3, 3]]), jnp.asarray(normal(2, 5))
    for call in (
        lambda m: m.embed(ids),
        lambda m: m.embed(inputs=ids[0, 0]),
        lambda m: m.embed.attend(query),
    ):
        assert call(ours).dtype == call(theirs).dtype
        assert_equal(call(ours), call(theirs))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"param_dtype": jnp.bfloat16},
        {"embedding_init": initializers.normal(0.03)},
        {"embedding_init": initializers.lecun_normal()},
        {"embedding_init": initializers.uniform(0.3)},
        {"embedding_init": nnx.with_metadata(initializers.truncated_normal(0.03), tag="a")},
        {"embedding_init": lambda key, shape, dtype: normal(*shape)},
        {"embedding_init": lambda key, shape, _: normal(*shape, seed=int(jax.random.bits(key)))},
    ],
)
def test_a_large_table_has_flax_s_initial_values(fully_optimized, options):
    ours, theirs = (m(90_001, 48, rngs=nnx.Rngs(3), **options) for m in (jembed.Embed, nnx.Embed))
    assert snapshot(ours) == snapshot(theirs)


def test_a_large_float64_table_and_other_kinds_of_key(fully_optimized, x64):
    for key, dtype in [
        (jax.random.key(1), jnp.float64),
        (jax.random.key(1, impl="rbg"), jnp.float32),
    ]:
        make = lambda m: m(50_000, 48, param_dtype=dtype, rngs=nnx.Rngs(key))  # noqa: B023
        assert snapshot(make(jembed.Embed)) == snapshot(make(nnx.Embed))


def test_initial_values_from_arrays(tmp_path):
    values = normal(70_000, 33, dtype=np.float64)
    np.save(tmp_path / "rows.npy", values)
    own = jnp.asarray(values)
    for source in (values, np.load(tmp_path / "rows.npy", mmap_mode="r"), own):
        module = jembed.Embed(70_000, 33, embedding_init=source, rngs=nnx.Rngs(0))
        assert_equal(module.embedding[...], values.astype(np.float32))
        module.write([0], np.zeros((1, 33)))
        assert_equal(np.asarray(source[0], np.float32), values[0].astype(np.float32))
    with pytest.raises(ValueError, match=r"shape \(70000, 33\), but the table is \(5, 33\)"):
        jembed.Embed(5, 33, embedding_init=values, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("kind", ["module", "collection"])
def test_read_write_and_iter_rows(placement, kind):
    rows, rngs = normal(5, 2), nnx.Rngs(0)
    options = {
        "embedding_init": rows,
        "padding_id": 0,
        "dtype": jnp.bfloat16,
        "placement": placement,
    }
    if kind == "module":
        owner = jembed.EmbeddingBag(5, 2, name="b", **options, rngs=rngs)
    else:
        owner = jembed.EmbeddingCollection(
            {n: jembed.Table(5, 2, **options) for n in "abc"}, rngs=rngs
        )
    table_of = lambda owner: owner if kind == "module" else owner.tables["b"]
    table = table_of(owner)
    assert_equal(table.read([[0, 4]]), rows[None, [0, 4]])
    table.write([3, 0, 3], [[1, 1], [2, 2], [3, 3]])
    table.write([], np.zeros((0, 2)))
    with pytest.warns(jembed.BadIdWarning, match="table 'b'"):
        write = nnx.jit(lambda owner, ids: table_of(owner).write(ids, jnp.full((3, 2), 7.0)))
        write(owner, np.array([5, 1, -1]))
        jax.block_until_ready(owner)
    expected = np.array([[2, 2], [7, 7], rows[2], [3, 3], rows[4]])
    batches = list(table.iter_rows(2))
    assert [list(ids) for ids, _ in batches] == [[0, 1], [2, 3], [4]]
    assert_equal(np.concatenate([values for _, values in batches]), expected)
    assert_equal(table.embedding[...], expected)

    with pytest.raises(IndexError, match="table 'b' has 5 rows"):
        table.write([1, 5], np.zeros((2, 2)))
    with pytest.raises(ValueError, match=r"need \(2, 2\)"):
        table.write([1, 2], np.zeros(2))
    assert_equal(table.embedding[...], expected)
    for neighbour in "ac" if kind == "collection" else "":
        assert_equal(owner.tables[neighbour].embedding, rows)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_embeddings": 0}, ValueError, "num_embeddings is 0"),
        ({"num_embeddings": 1e6}, ValueError, "num_embeddings is 1000000.0"),
        ({"num_embeddings": 2**31}, ValueError, "split it"),
        ({"param_dtype": jnp.int8}, TypeError, "float types"),
        ({"mode": None}, ValueError, "mode is None"),
        ({"out_of_range": "clip"}, ValueError, "out_of_range is 'clip'"),
        ({"placement": "cpu"}, TypeError, "jembed.Placement"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jembed.EmbeddingBag(**{"num_embeddings": 3, "features": 2, **options}, rngs=nnx.Rngs(0))


@on_cpu_only
def test_a_placement_is_resolved():
    first, second = jax.devices()[:2]
    assert Placement().resolve() == Placement(first, "native")
    assert Placement("cpu").resolve() == Placement(first, "native")
    assert Placement(second).resolve() == Placement(second, "native")
    assert Placement(implementation="native").resolve() == Placement(first, "native")
    assert Placement(implementation="pallas").resolve() == Placement(first, "pallas")
    with jax.default_device(second):
        assert Placement(implementation="xla").resolve() == Placement(second, "xla")
    with pytest.raises(ValueError, match="implementation='native' cannot run on device='gpu'"):
        Placement("gpu", "native").resolve()
    with pytest.raises(ValueError, match="device is 'tpu', but JAX has only these here: cpu"):
        Placement("tpu").resolve()
    with pytest.raises(ValueError, match="implementation is 'cuda'"):
        Placement(implementation="cuda")


def test_a_table_lives_on_its_device():
    device = jax.devices("cpu")[2]
    module = jembed.Embed(3, 2, placement=Placement(device), rngs=nnx.Rngs(0))
    state = jembed.optim.rowwise_adagrad(0.1).init(module.embedding[...])
    for array in (module.embedding[...], module([1]), state.slots["accumulator"]):
        assert array.devices() == {device}
