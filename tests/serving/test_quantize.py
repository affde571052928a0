"""Quantized tables in the functions and the modules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from peers import peer, torch  # noqa: F401
from quantized_rows import decode_rows, random_quantized_rows
from safetensors.numpy import load_file
from saved_models import Model, batch_at, bits, one_table, rows_of

import jembed
from jembed import Bags, QuantizedTable, Table, optim
from jembed._blocks import _table_rows

import reference
from support import MODES, assert_close, assert_equal, normal, random_bags, temporary_bytes


@pytest.mark.parametrize("num_bits", [8, 4])
def test_lookups_and_the_gradient_of_weights(implementation, num_bits):
    packed, rows = random_quantized_rows(9, 5, num_bits)
    table, bags = QuantizedTable(packed, num_bits, 5), random_bags(9, weighted=True, spare=0)

    def results(table):
        def pooled(mode, weights):
            weighted = Bags(bags.ids, bags.offsets, weights)
            return jembed.embedding_bag(table, weighted, mode=mode, implementation=implementation)

        grad = jax.grad(lambda w: sum((pooled(m, w) ** 2).sum() for m in ("mean", "max")))
        copied = jembed.embedding(table, bags, padding_id=4, implementation=implementation)
        return [pooled(mode, bags.weights) for mode in MODES], copied, grad(bags.weights)

    pooled, *others = jax.jit(results)(table)
    for mode, values in zip(MODES, pooled, strict=True):
        assert_close(values, reference.embedding_bag(rows, bags, mode))
    for ours, expected in zip(others, jax.jit(results)(np.float32(rows))[1:], strict=True):
        assert_close(ours, expected, slack=3)


def test_vmap_over_tables_and_over_ids():
    packed, rows = random_quantized_rows(8, 6, 4)
    stacked = jax.tree.map(lambda array: array.reshape(2, 4, -1), QuantizedTable(packed, 4))
    ids = np.array([[3, 0], [1, 1]])
    assert_close(jax.vmap(jembed.embedding)(stacked, ids), rows[ids + np.array([[0], [4]])])
    assert_close(jax.vmap(jembed.embedding, (None, 0))(QuantizedTable(packed, 4), ids), rows[ids])


@pytest.mark.parametrize(("num_bits", "name"), [(8, "byte"), (4, "4bit")])
def test_pytorch_reads_our_file_and_we_read_its_bytes(torch, tmp_path, num_bits, name):
    rows, bags = normal(9, 8), random_bags(9, weighted=True, spare=0)
    theirs = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(torch.tensor(rows))
    model = jembed.quantize(one_table(rows), f"int{num_bits}")
    jembed.save_tables(tmp_path / "a.safetensors", model)
    assert_equal(load_file(tmp_path / "a.safetensors")["weight"], theirs)
    ids, offsets, weights = map(torch.tensor, (bags.ids, bags.offsets, bags.weights))
    expected = getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets")(
        theirs, ids, offsets, per_sample_weights=weights, include_last_offset=True
    )
    assert_close(model(bags), expected)
    assert_close(jembed.embedding_bag(QuantizedTable(theirs, num_bits), bags), expected)


@pytest.mark.parametrize("num_bits", [8, 4])
def test_fbgemms_rows(torch, num_bits):
    tbe = peer("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    kind, bags = getattr(tbe.SparseType, f"INT{num_bits}"), random_bags(9, spare=0)
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", 9, 40, kind, tbe.EmbeddingLocation.HOST)],
        device="cpu", output_dtype=tbe.SparseType.FP32, row_alignment=16,
    )  # fmt: skip
    module.initialize_weights()
    ((packed, _),) = module.split_embedding_weights(split_scale_shifts=False)
    packed[:, 4:] = torch.tensor(normal(9, packed.shape[1]).view(np.uint8)[:, 4 : packed.shape[1]])
    packed[:, :4] = torch.tensor((normal(9, 2, dtype=np.float16) / 64).view(np.uint8))
    expected = module(torch.tensor(bags.ids), torch.tensor(bags.offsets))
    table = QuantizedTable.from_fbgemm(packed, num_bits, 40)
    assert_close(jembed.embedding_bag(table, bags), expected)
    model, used = one_table(normal(9, 40)), 4 + 5 * num_bits
    with pytest.raises(ValueError, match=f"padding of zeros.*first {used} columns"):
        jembed.load_tables({"weight": packed}, model, fused="fbgemm")
    jembed.load_tables({"weight": packed[:, :used]}, model, fused="fbgemm")
    assert_close(model(bags), expected)


@pytest.mark.parametrize(
    "precision",
    ["int8", "int4", pytest.param("float8", marks=pytest.mark.large), "bfloat16", "float16"],
)
def test_a_model(precision, tmp_path):
    model = Model()
    before, small = bits(model), jembed.quantize(model, precision)
    assert bits(model) == before
    rows, small_rows = rows_of(model), rows_of(small)
    for name, exact in rows.items():
        exact = np.float32(exact)
        if precision.startswith("int"):
            step = np.ptp(exact, axis=1, keepdims=True) / (2 ** int(precision[3:]) - 1)
            assert (np.abs(small_rows[name] - exact) <= 0.51 * step).all()
        elif precision == "float8":
            limit = np.maximum(np.abs(exact) / 16, np.abs(exact).max() / 2**17)
            assert (np.abs(small_rows[name] - exact) <= limit).all()
        else:
            assert_equal(small_rows[name], exact.astype(precision))
    batch = batch_at(0)
    films = small.items({"films": batch["films"]})["films"]
    assert films.dtype == small.users(batch["users"]).dtype == np.float32
    assert_close(films, np.float64(small_rows["films"])[batch["films"]].sum(axis=1))
    assert_close(small.words.attend(normal(8)), np.float64(small_rows["words"]) @ normal(8))
    assert_close(small.items.tables["genres"].embedding, small_rows["genres"])

    # It restores like any other, and from a checkpoint of floats too.
    for saved in (small, model):
        jembed.save(tmp_path, saved)
        restored = jembed.quantize(nnx.eval_shape(Model), precision)
        jembed.restore(tmp_path, restored)
        assert bits(restored) == bits(small)
    for leaf in jax.tree.leaves(nnx.state(model)):
        leaf.delete()
    assert bits(restored) == bits(small)


def test_each_table_has_its_own_precision(tmp_path):
    model, batch = Model(), batch_at(0)
    chosen = {"users": "int4", "words": "float32", "films": "float8", "genres": "int8"}
    dtype = {model.users: "int4", "words": None, "items.films": "float8", ...: "int8"}
    small = jembed.quantize(model, dtype)
    for name, precision in chosen.items():
        assert_close(rows_of(small)[name], jembed.quantize(rows_of(model)[name], precision))
    features = {name: batch[name] for name in ("genres", "films")}
    expected = [rows_of(small)[name][batch[name]].sum(axis=1) for name in ("films", "genres")]
    assert_close(small.items(small.items.pack(features), concat=True), np.hstack(expected))
    with pytest.raises(ValueError, match="packed by"):
        small.items(model.items.pack(features))

    jembed.save(tmp_path / "first", model)
    served = jembed.for_serving(nnx.eval_shape(Model), dtype=chosen | {...: "int8"})
    jembed.restore(tmp_path / "first", served)
    assert bits(served) == bits(small)
    model.items.tables["genres"].write([1], normal(1, 8))
    jembed.save_delta(tmp_path / "delta", model, since=tmp_path / "first")
    jembed.apply_delta(tmp_path / "delta", served)
    assert bits(served) == bits(jembed.quantize(model, dtype))
    with pytest.raises(ValueError, match="a precision for 'film', but the tables are"):
        jembed.quantize(model, {"film": "int8"})


def test_linens_tables_have_their_own_precisions():
    params = {name: {"embedding": normal(9, 4)} for name in ("user", "item")}
    small = jembed.quantize(params, {"item": "float8"})
    assert small["item"]["embedding"].precision == "float8"
    assert_equal(small["user"]["embedding"], normal(9, 4))
    stacked = jembed.linen.EmbeddingCollection({"a": Table(3, 4), "b": Table(3, 4)})
    with pytest.raises(ValueError, match="separate Linen modules"):
        jembed.quantize(stacked.init(jax.random.key(0), {"a": np.int32([0])}), {"a": "int8"})


def test_float8_rows_are_searched_and_exported():
    packed, rows = random_quantized_rows(50, 40, 8, is_float=True)
    table, queries = QuantizedTable(packed, 8, 40, is_float=True), normal(3, 40)
    scores, ids = jembed.top_k(queries, table, 4)
    assert_equal(ids, reference.top_k(queries, rows, 4)[1])
    assert_close(scores, reference.top_k(queries, rows, 4)[0])
    some = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.int32)
    exported = jax.export.export(jax.jit(jembed.embedding))(table, some).serialize()
    assert_equal(jax.export.deserialize(exported).call(table, np.int32([7, 0])), rows[[7, 0]])


def test_a_head_is_trained_on_a_quantized_table():
    head = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    model = jembed.quantize(nnx.Dict(table=one_table(normal(9, 4)), head=head))
    optimizer, table = jembed.Optimizer(model, optax.sgd(1)), bits(model.table)
    optimizer.update(model, jembed.grad(lambda m: m.head(m.table([[1, 2]])).sum())(model))
    assert_close(head.kernel[...] - model.head.kernel[...], model.table([[1, 2]]).T)
    assert bits(model.table) == table
    with pytest.raises(ValueError, match="cannot be trained"):
        optim.sgd(1).init(model.table.embedding.get_value())


def test_writes_and_deltas_are_encoded(tmp_path):
    model = one_table(normal(9, 5))
    jembed.save(tmp_path / "whole", model)
    written, served = jembed.quantize(model, "int4"), jembed.quantize(model, "int4")
    for each in (model, written):
        each.write([7, 2, 7], normal(3, 5))
    jembed.save_delta(tmp_path / "delta", model, since=tmp_path / "whole")
    jembed.apply_delta(tmp_path / "delta", served)
    assert bits(written) == bits(served) == bits(jembed.quantize(model, "int4"))


def test_arrays_in_memory_on_disk_and_traced(tmp_path, monkeypatch):
    monkeypatch.setattr(_table_rows, "BLOCK_BYTES", 100)
    np.save(tmp_path / "rows.npy", rows := normal(9, 5))
    table = jembed.quantize(jnp.asarray(rows))
    assert (table.shape, table.bits, table.nbytes) == ((9, 5), 8, 9 * 13)
    assert_close(table.dequantize(), decode_rows(np.asarray(table.packed), 5, 8))
    assert_equal(jembed.quantize(jembed.read_table(tmp_path / "rows.npy")).packed, table.packed)
    assert_equal(jax.jit(jembed.quantize)(rows).packed, table.packed)
    assert_equal(jembed.quantize(table, jnp.float16), np.float16(table))
    abstract = nnx.eval_shape(lambda: jembed.quantize(Model()))
    assert abstract.users.embedding.get_value().packed.shape == (37, 16)


def test_linens_parameters():
    module = jembed.linen.EmbeddingCollection({"a": Table(3, 4), "b": Table(5, 4)})
    features = {"b": np.array([[4, 0]])}
    variables = module.init(jax.random.key(0), features)
    small = jembed.quantize(variables)
    rows = small["params"]["stack_0"].value.dequantize()
    np.testing.assert_allclose(rows, variables["params"]["stack_0"].value, atol=0.01)
    assert_close(module.apply(small, features)["b"][0], rows[7] + rows[3])


def test_a_module_decodes_only_what_it_reads():
    def build():
        return jembed.EmbeddingBag(1 << 20, 64, mode="mean", rngs=nnx.Rngs(0))

    model = jembed.quantize(nnx.eval_shape(build))
    assert temporary_bytes(jax.jit(lambda m, b: m(b)).lower(model, random_bags(9))) < 1 << 16


@pytest.mark.host_only
@pytest.mark.parametrize(("dtype", "value"), [("float8", np.inf), ("int4", 1e6)])
def test_a_row_that_codes_cannot_hold_is_not_written(dtype, value):
    model = jembed.quantize(one_table(normal(9, 4)), dtype)
    before = np.array(model.embedding[...].packed)
    with pytest.raises(ValueError, match=f"row 6 of .* {dtype} cannot hold"):
        model.write([2, 6], [[1, 2, 3, 4], [0, value, 0, 0]])
    assert_equal(model.embedding[...].packed, before)


def test_mistakes():
    rows = normal(9, 4)
    rows[6, 1] = 1e6
    for arguments, message in [
        ((nnx.Dict(t=one_table(rows)), "int4"), r"row 6 of table 't' .* int4 cannot hold"),
        ((rows, "float16"), "row 6 .* float16 cannot hold"),
        ((rows * np.float32("nan"),), "row 0 .* nan"),
        ((rows, "int2"), "Use one of 'int8'"),
        ((rows[0],), r"not \[rows, features\]"),
        ((nnx.Linear(1, 1, rngs=nnx.Rngs(0)),), "none of jembed's tables"),
        (({"kernel": rows},), "has no table"),
    ]:
        with pytest.raises(ValueError, match=message):
            jembed.quantize(*arguments)
    with pytest.raises(ValueError, match="must be uint8"):
        QuantizedTable(rows, 8)
    with pytest.raises(ValueError, match=r"are uint8 \[\.\.\., 13\]"):
        QuantizedTable(np.zeros((2, 12), np.uint8), 8, 5)
    with pytest.raises(IndexError, match="has 9 rows"):
        jembed.embedding(jembed.quantize(rows), [9])


USES_OF_AN_ARRAY = {
    "a tied head": lambda table, x: x @ table.T,
    "a product": lambda table, x: table @ x.T,
    "NumPy on the left": lambda table, x: normal(2, 9) @ table,
    "functions": lambda table, x: jnp.einsum("bd,nd->bn", x, table) * jnp.linalg.norm(table),
    "arithmetic": lambda table, x: (2 * table - table / 3 + x[:1]) * abs(-table) ** 2,
    "rows": lambda table, x: table[np.array([[8, 0]])] + table[-1].reshape(1, 1, 4),
    "columns": lambda table, x: table[2:5, :2].astype(jnp.float32) + len(table) + table.size,
    "methods": lambda table, x: table.mean(axis=0) + table.reshape(-1)[:4],
}


@pytest.mark.parametrize(
    ("precision", "scheme"), [("int8", None), ("int4", None), ("int4", jembed.sharding.RowWise)]
)
def test_a_quantized_table_acts_as_the_array_of_its_rows(precision, scheme):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    placement = scheme and jembed.Placement(mesh, sharding=scheme("x"))
    model = jembed.Embed(9, 4, embedding_init=normal(9, 4), placement=placement, rngs=nnx.Rngs(0))
    model, x = jembed.quantize(model, precision), jnp.asarray(normal(3, 4))

    def uses(table):
        return {name: use(table, x) for name, use in USES_OF_AN_ARRAY.items()}

    rows = np.asarray(model.read(np.arange(9)))
    expected = jax.jit(uses)(rows)
    for name, found in jax.jit(lambda model: uses(model.embedding[...]))(model).items():
        np.testing.assert_allclose(found, expected[name], 1e-5, 1e-5, err_msg=name)
    assert_close(x @ model.embedding[...].T, model.attend(x))
    assert_close(jnp.dot(model.embedding, x.T), expected["a product"])


def test_what_a_quantized_table_cannot_do_as_an_array():
    model = jembed.quantize(one_table(normal(9, 4)))
    with pytest.raises(TypeError, match="module's write"):
        model.embedding[...] = normal(9, 4)
    with pytest.raises(AttributeError, match="dequantize"):
        model.embedding[...].at[0].set(1)
