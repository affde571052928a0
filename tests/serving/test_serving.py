"""for_serving, and what jax.export makes of it."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from saved_models import bits

import jembed
from jembed import Keys, Placement, SplitKeys, Table
from jembed._tables import _key_index
from jembed._tables._key_index import KeyIndex, find_keys, index_of

from support import assert_close, assert_equal, normal, on_cpu_only

KEYS = np.array([0, -1, 1 << 32, 1, -(2**63), 2**63 - 1, 77])
UNKNOWN = (1 << 32) + 1
DRAM = Placement(memory=jembed.Offload("dram", cache_rows=16))


class Model(nnx.Module):
    def __init__(self):
        rngs, mesh = nnx.Rngs(0), jax.sharding.Mesh(jax.devices()[:2], ("x",))
        tables = {
            "users": Table(None, 4, mode="mean", padding_id=77, placement=DRAM),
            "shops": Table(50, 4, padding_id=3, placement=DRAM, embedding_init=normal(50, 4)),
            "days": Table(7, 4, out_of_range="error", embedding_init=normal(7, 4)),
        }
        self.tables = jembed.EmbeddingCollection(tables, {"buyers": "users"}, rngs=rngs)
        placement = Placement(mesh, sharding=jembed.sharding.RowWise("x"))
        self.words = jembed.Embed(5, 4, embedding_init=normal(5, 4), placement=placement, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, buyers, shops, days):
        pooled = self.tables({"buyers": buyers, "shops": shops, "days": days})
        return self.dropout(sum(pooled.values()) + self.words(days % 5))


BATCH = (
    Keys.from_lists([[-1, UNKNOWN, 1 << 32], [77], [-(2**63), 2**63 - 1, 0, 1]], capacity=9),
    Keys([[49, 3], [0, 0], [7, 8]]),
    np.array([6, 0, 2], np.int32),
)


def expected(convert=lambda rows: rows):
    users, shops, days, words = (np.asarray(convert(normal(n, 4, seed=s))) for n, s in SHAPES)
    buyers = [users[[1, 2]].mean(axis=0), np.zeros(4), users[[4, 5, 0, 3]].mean(axis=0)]
    shops = [shops[49], 2 * shops[0], shops[7] + shops[8]]
    return np.array(buyers) + shops + days[[6, 0, 2]] + words[[1, 0, 2]]


SHAPES = (7, 1), (50, 0), (7, 0), (5, 0)


@pytest.fixture(scope="module")
def model():
    model = Model()
    model.tables.tables["users"].write(KEYS, normal(7, 4, seed=1))
    return model


def test_a_frozen_model_takes_keys_and_split_keys(model):
    served = jembed.for_serving(model)
    assert_close(served(*BATCH), expected())
    split = SplitKeys.from_keys(BATCH[0]), SplitKeys.from_keys(BATCH[1]), BATCH[2]
    assert_close(jax.jit(lambda model, batch: model(*batch))(served, split), expected())
    assert {len(leaf.devices()) for leaf in jax.tree.leaves(nnx.state(served))} == {1}
    assert not jax.tree.leaves(nnx.state(served, nnx.Param)) and not model.dropout.deterministic
    users = served.tables.tables["users"]
    assert users.num_embeddings is None
    assert_equal(users.read([UNKNOWN, -1]), [np.zeros(4), normal(7, 4, seed=1)[1]])
    assert_equal(users.contains([[UNKNOWN, 0]]), [[False, True]])
    assert sorted(np.concatenate([keys for keys, _ in users.iter_rows(4)])) == sorted(KEYS)


RUN_EXPORTED = """
import sys
import jax, numpy as np
with open(sys.argv[1], "rb") as file:
    exported = jax.export.deserialize(file.read())
np.save(sys.argv[3], exported.call(*np.load(sys.argv[2]).values()))
assert "jembed" not in sys.modules and "flax" not in sys.modules
"""


def test_a_process_without_jembed_runs_the_export(model, tmp_path):
    served = jembed.for_serving(model, dtype="int8")

    def serve(buyers, offsets, shops, days):
        return served(SplitKeys(buyers, offsets), SplitKeys(shops), days)

    buyers, shops = (keys.keys[..., None].view("<u4") for keys in BATCH[:2])
    arguments = buyers, BATCH[0].offsets, shops, BATCH[2]
    size, capacity = jax.export.symbolic_shape("size, capacity")
    shapes = (capacity, 2), (size + 1,), (size, 2, 2), (size,)
    types = [jax.ShapeDtypeStruct(s, a.dtype) for s, a in zip(shapes, arguments, strict=True)]
    exported = jax.export.export(jax.jit(serve))(*types)
    paths = [tmp_path / name for name in ("model", "in.npz", "out.npy")]
    paths[0].write_bytes(exported.serialize())
    np.savez(paths[1], *arguments)
    subprocess.run([sys.executable, "-c", RUN_EXPORTED, *paths], check=True, timeout=120)
    assert_close(np.load(paths[2]), expected(jembed.quantize))


def test_a_serialized_program_takes_split_keys_and_quantized_tables(model):
    served, keys = jembed.for_serving(model), [SplitKeys.from_keys(each) for each in BATCH[:2]]
    table = jembed.quantize(normal(7, 3), "int4")

    def serve(buyers, shops, days, table):
        return served(buyers, shops, days), jembed.embedding(table, days), table

    program = jax.export.export(jax.jit(serve))(*keys, BATCH[2], table).serialize()
    pooled, rows, returned = jax.export.deserialize(program).call(*keys, BATCH[2], table)
    assert_close(pooled, expected())
    assert_close(rows, table.dequantize()[BATCH[2]])
    assert (returned.shape, returned.bits) == ((7, 3), 4)


def test_split_keys_compare_by_value():
    def split(lists, **options):
        return SplitKeys.from_keys(Keys.from_lists(lists, **options))

    keys = split([[2**60], [5, 6]])
    assert len({keys, split([[2**60], [5, 6]], capacity=9), jax.device_put(keys)}) == 1
    assert keys not in (split([[0], [5, 6]]), split([[2**60, 5], [6]]), None)
    assert keys != split([[2**60], [5, 6]], weights=[[1], [1, 2]])
    assert SplitKeys.from_keys(KEYS) == SplitKeys.from_keys(KEYS) != SplitKeys.from_keys(KEYS[::-1])


@on_cpu_only
def test_an_export_keeps_the_native_kernels_if_they_are_named():
    table = jembed.EmbeddingBag(9, 4, embedding_init=normal(9, 4), rngs=nnx.Rngs(0))
    served = jembed.for_serving(table, placement=Placement(implementation="native"))
    checks = [jax.export.DisabledSafetyCheck.custom_call("jembed_pool")]
    ids = np.array([[1, 8], [2, 99]], np.int32)
    exported = jax.export.export(jax.jit(lambda ids: served(ids)), disabled_checks=checks)(ids)
    assert "jembed_pool" in exported.mlir_module()
    pooled = jax.export.deserialize(exported.serialize()).call(ids)
    assert_close(pooled, [normal(9, 4)[[1, 8]].sum(axis=0), normal(9, 4)[2]])


def test_a_frozen_model_is_saved_and_restored_on_a_mesh(model, tmp_path):
    served = jembed.for_serving(model, dtype="int4")
    jembed.save(tmp_path, served)
    abstract = nnx.eval_shape(Model)
    jembed.restore(tmp_path, restored := jembed.for_serving(abstract, dtype="int4"))
    assert bits(restored) == bits(served)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    placement = Placement(mesh, sharding=jembed.sharding.ColumnWise("x"))
    jembed.restore(
        tmp_path, spread := jembed.for_serving(abstract, dtype="int4", placement=placement)
    )
    assert_close(spread(*BATCH), expected(lambda rows: jembed.quantize(rows, "int4")))


@pytest.mark.parametrize("num_buckets", [1, 700])
def test_the_index_finds_exactly_its_keys(num_buckets, monkeypatch):
    rng = np.random.default_rng(0)
    keys = np.unique((rng.integers(-9, 9, 900) << 32) + rng.integers(-30, 30, 900) * 2**26)
    if num_buckets == 1:
        monkeypatch.setattr(_key_index, "_buckets", lambda low, *_: (low * 0).astype(np.int32))
    stored, capacity = rng.permutation(keys)[:500], 500 + num_buckets
    index = KeyIndex(index_of(stored, np.arange(500), capacity))
    places = {key: place for place, key in enumerate(stored)}
    assert_equal(find_keys(index, keys), [places.get(key, -1) for key in keys])


def test_sequences_and_mistakes():
    table = jembed.Embed(None, 4, placement=DRAM, rngs=nnx.Rngs(0))
    table.write(KEYS, normal(7, 4))
    served, keys = jembed.quantize(table, "float32"), SplitKeys.from_keys(Keys([1, -1], [0, 0, 2]))
    padded, mask = jembed.pad_sequences(served(keys), keys.ids, 2)
    assert_equal(padded[1], normal(7, 4)[[3, 1]])
    assert_equal(mask, [[0, 0], [1, 1]])
    for call, message in [
        (lambda: served(np.array([1])), "takes no plain ids"),
        (lambda: served.attend(jnp.ones(4)), "cannot attend"),
        (lambda: served.write([1], normal(1, 4)), "apply_delta"),
        (lambda: jembed.Embed(2, 2, rngs=nnx.Rngs(0))(keys), "only for the modules"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match="cannot offload"):
        jembed.for_serving(table, placement=DRAM)
    with pytest.raises(IndexError, match="has 2 rows"):
        jembed.for_serving(jembed.Embed(2, 2, rngs=nnx.Rngs(0)))(Keys([UNKNOWN]))
