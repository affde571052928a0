"""Weights and inputs on their way between jembed and other frameworks."""

import io
import json
import os
import pickle
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from peers import peer, torch  # noqa: F401
from quantized_rows import random_quantized_rows
from safetensors.numpy import load_file, save_file
from saved_models import Model, assert_same_rows, bits, one_table, rows_of

import jembed
from jembed import Bags, Table
from jembed._blocks import _table_rows

from support import assert_close, assert_equal, normal

ROWS = normal(9, 4)


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(_table_rows, "BLOCK_BYTES", 128)


def blank(**options):
    return one_table(np.zeros_like(ROWS), **options)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_tables_come_back_under_pytorchs_names(tmp_path, suffix):
    path, saved, loaded = tmp_path / f"tables{suffix}", Model(0), nnx.eval_shape(Model)
    jembed.save_tables(path, saved)
    arrays = np.load(path) if suffix == ".npz" else load_file(path)
    bags = {f"items.embedding_bags.{name}.weight" for name in ("films", "genres", "tags")}
    assert set(arrays) == {"users.weight", "words.weight", *bags}
    assert_equal(arrays["items.embedding_bags.tags.weight"], rows_of(saved)["tags"])
    jembed.load_tables(path, loaded)
    assert_same_rows(rows_of(loaded), rows_of(saved))
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize(
    "array",
    [ROWS, np.asfortranarray(ROWS), ROWS.astype(">f4"), ROWS.astype("f8"), ROWS.astype("f2")],
    ids=["plain", "by columns", "big-endian", "float64", "float16"],
)
@pytest.mark.parametrize("write", [np.save, np.savez, np.savez_compressed])
def test_numpys_files(tmp_path, array, write):
    write(tmp_path / "rows", array)
    (path,) = tmp_path.iterdir()
    jembed.load_tables(path, model := blank())
    assert_equal(model.embedding[...], array)
    assert_equal(jembed.read_table(path), array)


def test_a_map_of_a_file_makes_a_table(tmp_path):
    jembed.save_tables(tmp_path / "rows.npy", one_table(ROWS))
    assert_equal(np.load(tmp_path / "rows.npy"), ROWS)
    save_file(
        {"a": ROWS.astype(jnp.bfloat16), "odd": np.zeros(3, "u1")}, tmp_path / "1.safetensors"
    )
    save_file({"empty": np.zeros((0, 2))}, tmp_path / "2.safetensors")
    rows = jembed.read_table(tmp_path, "a")
    assert isinstance(rows, np.memmap) and not rows.flags.writeable
    model = jembed.Embed(*rows.shape, embedding_init=rows, rngs=nnx.Rngs(0))
    assert_equal(model.embedding[...], ROWS.astype(jnp.bfloat16))
    with pytest.raises(ValueError, match=r"has 'a' \[9, 4\], 'empty' \[0, 2\], so give a name"):
        jembed.read_table(tmp_path)


def test_torchrecs_names_are_found_under_any_prefix():
    tables = {"user": Table(9, 4), "next_user": Table(9, 4, mode=None)}
    model = nnx.Dict(sparse=jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0)))
    state = {
        "module.arch.ebc.embedding_bags.user.weight": ROWS,
        "module.arch.ec.embeddings.next_user.weight": 2 * ROWS,
        "module.dense.weight": 3 * ROWS,
        "ragged": [[1], []],
    }
    jembed.load_tables(state, model)
    assert_equal(model.sparse.stacks[0][...], np.vstack([ROWS, 2 * ROWS]))
    state["other.embedding_bags.user.weight"] = 4 * ROWS
    with pytest.raises(ValueError, match=r"'other\.embedding_bags\.user\.weight'.*Say which"):
        jembed.load_tables(state, model)
    jembed.load_tables(state, model, names={"sparse.user": "other.embedding_bags.user.weight"})
    assert_equal(model.sparse.stacks[0][...], np.vstack([4 * ROWS, 2 * ROWS]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_move_both_ways_with_pytorch(torch, tmp_path, dtype):
    import safetensors.torch

    theirs = torch.nn.ModuleDict({"bag": torch.nn.EmbeddingBag(9, 4, dtype=getattr(torch, dtype))})
    ours, path = nnx.Dict(bag=blank(param_dtype=jnp.dtype(dtype))), tmp_path / "a.safetensors"
    safetensors.torch.save_file(theirs.state_dict(), path)
    for source in (path, theirs.state_dict()):
        ours.bag.write(np.arange(9), ROWS)
        jembed.load_tables(source, ours)
        assert_equal(ours.bag.embedding[...], theirs.bag.weight.detach().float())
    ours.bag.write(np.arange(9), ROWS)
    jembed.save_tables(path, ours)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert_equal(theirs.bag.weight.detach().float(), ROWS.astype(dtype))
    torch.save(theirs.state_dict(), path)
    with pytest.raises(ValueError, match="is a pickle"):
        jembed.load_tables(path, ours)


@pytest.mark.parametrize("num_bits", [8, 4])
def test_fused_rows_are_decoded(num_bits):
    packed, rows = random_quantized_rows(9, 4, num_bits)
    with pytest.raises(ValueError, match="pass fused="):
        jembed.load_tables({"weight": packed}, blank())
    jembed.load_tables({"weight": packed}, model := blank(), fused="pytorch")
    assert_close(model.embedding[...], rows)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("something was unpickled",)


def zipped(name, data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return file.getvalue()


def safetensors_with(**changes):
    entry = {"dtype": "F32", "shape": [9, 4], "data_offsets": [0, 144], **changes}
    header = json.dumps({"weight": entry}).encode()
    return len(header).to_bytes(8, "little") + header + ROWS.tobytes()


LAST_ROW_TOO_LARGE = np.vstack([ROWS[:8], np.full((1, 4), 1e300)])
BAD_FILES = {
    "is empty": b"",
    "not a safetensors": b"id,x\n1,0.5\n",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "is a pickle": pickle.dumps(Trap()),
    "pickled objects": npy(np.array([Trap()])),
    "of a type that cannot be read": zipped("weight.npy", npy(np.array([Trap()]))),
    "has 271 bytes, but its header says 272": npy(ROWS)[:-1],
    "cut short": zipped("weight.npy", npy(ROWS))[:-30],
    "Bad CRC": zipped("weight.npy", npy(ROWS)).replace(ROWS[8].tobytes(), bytes(16)),
    "its header says": safetensors_with()[:-1],
    "ends within its header": safetensors_with()[:20],
    "does not fit its place": safetensors_with(shape=[-9, -4]),
    "header is not valid": safetensors_with(data_offsets=None),
    r"int32 \[9, 4\], which does not fit": safetensors_with(dtype="I32"),
    r"float32 \[4, 9\], which does not fit": npy(ROWS.T),
    "row 8 .* float32 cannot hold": npy(LAST_ROW_TOO_LARGE),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_changes_nothing(tmp_path, message):
    (tmp_path / "file").write_bytes(BAD_FILES[message])
    model = blank()
    with pytest.raises(ValueError, match=message):
        jembed.load_tables(tmp_path / "file", model)
    assert bits(model) == bits(blank())


def test_what_cannot_be_written_leaves_no_file(tmp_path):
    model = Model()
    for name, names, message in [
        ("a.pt", None, "must end in"),
        ("a.npy", None, "holds one array"),
        ("a.npz", {"users": "../users"}, "would be a path"),
        ("a.npz", {"user": "u"}, "the model's tables are"),
        ("a.npz", {"users": "u", "words": "u"}, "two tables"),
    ]:
        with pytest.raises(ValueError, match=message):
            jembed.save_tables(tmp_path / name, model, names=names)
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(not os.environ.get("JEMBED_DOWNLOAD"), reason="JEMBED_DOWNLOAD=1 gets 550 MB")
def test_gpt2s_token_table(monkeypatch):
    from huggingface_hub import hf_hub_download

    monkeypatch.undo()
    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    expected, ids = load_file(path)["wte.weight"], np.array([[464, 2068], [0, 50256]])
    model = nnx.eval_shape(lambda: nnx.Dict(wte=jembed.Embed(50257, 768, rngs=nnx.Rngs(0))))
    jembed.load_tables(path, model)
    np.testing.assert_array_equal(model.wte(np.arange(50257)), expected)
    rows = jembed.read_table(path, "wte.weight")
    made = jembed.Embed(*rows.shape, embedding_init=rows, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(made(ids), expected[ids])


@pytest.mark.parametrize("include_last_offset", [False, True])
def test_pytorchs_offsets(torch, include_last_offset):
    ids, weights = torch.tensor([1, 8, 8, 0, 3]), torch.tensor([0.5, 1, 2, -1, 3])
    offsets = torch.tensor([0, 0, 2, 5])
    expected = torch.nn.functional.embedding_bag(
        ids, torch.tensor(ROWS), offsets, mode="sum", per_sample_weights=weights,
        include_last_offset=include_last_offset,
    )  # fmt: skip
    bags = Bags.from_torch(ids, offsets, weights, 8, include_last_offset=include_last_offset)
    assert_close(jembed.embedding_bag(ROWS, bags), expected.numpy())


def test_pytorchs_offsets_when_traced_or_absent():
    bags = jax.jit(Bags.from_torch)(np.arange(5), np.array([0, 2]))
    assert_equal(bags.offsets, [0, 2, 5])
    assert Bags.from_torch([], []).num_bags == 0


def test_a_keyed_jagged_tensors_arrays():
    def as_lists(features):
        return {
            key: [list(part) for part in np.split(bags.ids, bags.offsets[1:])[:-1]]
            for key, bags in features.items()
        }

    keys, ids, lengths = ["b", "a"], np.arange(8), [2, 0, 1, 1, 1, 3]
    features = Bags.from_keyed_jagged(keys, ids, lengths, ids / 2, {"a": 9})
    assert as_lists(features) == {"b": [[0, 1], [], [2]], "a": [[3], [4], [5, 6, 7]]}
    assert_equal(features["a"].weights[:5], ids[3:] / 2)
    assert [bags.capacity for bags in features.values()] == [3, 9]
    features = Bags.from_keyed_jagged(keys, ids, lengths, batch_sizes=[5, 1])
    assert as_lists(features) == {"b": [[0, 1], [], [2], [3], [4]], "a": [[5, 6, 7]]}
    for arguments, message in [
        ((keys, ids, np.cumsum(lengths)), "np.diff"),
        ((keys, ids, [4, 3, 1]), "stride_per_key"),
        ((["a", "a"], ids, lengths), "distinct names"),
        ((keys, ids << 32, lengths), "does not fit in int32"),
    ]:
        with pytest.raises(ValueError, match=message):
            Bags.from_keyed_jagged(*arguments)


def fbgemm_rows(rows, kind, alignment):
    """As TorchRec fills an inference table, and what FBGEMM's own lookup then gives."""
    torch = peer("torch")
    tbe = peer("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", *rows.shape, getattr(tbe.SparseType, kind), tbe.EmbeddingLocation.HOST)],
        device="cpu", output_dtype=tbe.SparseType.FP32, row_alignment=alignment,
    )  # fmt: skip
    module.initialize_weights()
    if kind.startswith("INT"):
        quantize = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf
        fused = quantize(torch.tensor(rows), int(kind[3:]))
        weights = fused[:, :-4], fused[:, -4:]
    else:
        weights = torch.tensor(rows.astype(f"f{int(kind[2:]) // 8}").view(np.uint8)), None
    module.assign_embedding_weights([weights])
    ids = torch.arange(len(rows) + 1, dtype=torch.int32)
    return module, module(ids[:-1], ids).numpy()


@pytest.mark.parametrize("kind", ["INT8", "INT4", "INT2", "FP16", "FP32"])
def test_each_type_of_fbgemms_rows(kind):
    for width in (8, 16, 40):
        for alignment in (1, 16):
            module, expected = fbgemm_rows(normal(9, width), kind, alignment)
            ((whole, _, _),) = module.split_embedding_weights_with_scale_bias(0)
            model = one_table(np.ones((9, width), np.float32))
            jembed.load_tables({"weight": whole}, model, fused="fbgemm")
            assert_close(model.embedding[...], expected)
        if kind.startswith("INT"):
            (split,) = module.split_embedding_weights_with_scale_bias(2)
            state = dict(zip(["weight", "weight_qscale", "weight_qbias"], split, strict=True))
            jembed.load_tables(state, model := one_table(normal(9, width)), fused="fbgemm")
            assert_close(model.embedding[...], expected)


def test_fbgemms_fp8_rows(torch):
    tbe = peer("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", 32, 8, tbe.SparseType.FP8, tbe.EmbeddingLocation.HOST)],
        device="cpu", output_dtype=tbe.SparseType.FP32, row_alignment=16,
    )  # fmt: skip
    module.initialize_weights()
    module.assign_embedding_weights([(torch.arange(256).byte().view(32, 8), None)])
    ((whole, _, _),) = module.split_embedding_weights_with_scale_bias(0)
    jembed.load_tables({"weight": whole}, model := one_table(normal(32, 8)), fused="fbgemm_fp8")
    ids = torch.arange(33, dtype=torch.int32)
    assert_equal(model.embedding[...], module(ids[:-1], ids))


@pytest.mark.parametrize(
    ("name", "shape", "block", "dtype"),
    [
        ("weight_scale", (9, 3), (1, 32), "uint8"),
        ("scale", (9, 3), (1, 32), "float8_e8m0fnu"),
        ("weight_scale_inv", (2, 2), (8, 64), "float32"),
        ("weight_scale", (9,), (1, 80), "bfloat16"),
        ("weight_scale", (), (9, 80), "float32"),
    ],
)
def test_float8_codes_keep_their_values(torch, tmp_path, name, shape, block, dtype):
    codes = torch.tensor(normal(9, 80) * 50).to(torch.float8_e4m3fn)
    exponents = torch.tensor(np.random.default_rng(0).integers(-9, 9, shape))
    scales = (exponents + 127 if dtype == "uint8" else 2.0**exponents).to(getattr(torch, dtype))
    factors = np.kron(2.0 ** exponents.numpy().reshape((*shape, 1, 1)[:2]), np.ones(block))
    expected, source = codes.double().numpy() * factors[:9, :80], {"weight": codes, name: scales}
    peer("safetensors.torch").save_file(source, path := tmp_path / "theirs.safetensors")
    for each in (source, path):
        jembed.load_tables(each, model := jembed.quantize(one_table(normal(9, 80)), "float8"))
        assert_equal(model.read(np.arange(9)), expected)
    for path in (tmp_path / "ours.npy", tmp_path / "ours.safetensors"):
        jembed.save_tables(path, model)
        jembed.load_tables(path, floats := one_table(normal(9, 80)))
        assert_equal(floats.embedding[...], expected)
    assert peer("safetensors.torch").load_file(path)["weight"].dtype == torch.float8_e4m3fn
    for wrong in (torch.ones(7, 3), torch.ones(3)):
        with pytest.raises(ValueError, match="not a scale for each block"):
            jembed.load_tables({"weight": codes, name: wrong}, model)


def test_fbgemms_rows_of_one_size_are_told_apart_or_refused():
    def loaded(rows, width):
        model = one_table(normal(len(rows), width))
        jembed.load_tables({"weight": rows}, model, fused="fbgemm")
        return model.embedding[...]

    assert_equal(loaded(np.ones((2, 16), "f2").view("u1"), 16), np.ones((2, 16)))
    threes = np.zeros((2, 16), np.uint8)
    threes[:, :4], threes[:, 4:8] = np.float16([1, 0]).view("u1"), 255
    assert_equal(loaded(threes, 16), np.full((2, 16), 3))
    constant = np.zeros((2, 48), np.uint8)
    constant[:, :4] = np.float16([1, 7]).view("u1")
    assert_equal(loaded(constant, 40), np.full((2, 40), 7))
    with pytest.raises(ValueError, match="could be INT8 or FP16"):
        loaded(np.ones((2, 4), "f2").view("u1"), 4)
    with pytest.raises(ValueError, match="FP8 rows"):
        loaded(np.full((2, 16), 56, np.uint8), 16)
    with pytest.raises(ValueError, match="could be INT4 or FP8"):
        loaded(normal(9, 8).astype(jnp.float8_e4m3fn).view("u1"), 8)
    with pytest.raises(ValueError, match="does not fit"):
        loaded(np.ones((2, 25), np.uint8), 16)
    with pytest.raises(ValueError, match=r"Check the table's features.*first 40 columns"):
        loaded(np.ones((2, 48), np.uint8), 36)
    assert loaded(np.ones((2, 48), np.uint8)[:, :40], 36).shape == (2, 36)


@pytest.mark.parametrize("num_bits", [4, 2])
def test_a_tensor_of_packed_codes_says_how_many_bits_they_have(torch, num_bits):
    from torch.distributed._shard import sharded_tensor as sharded

    class Packed(torch.Tensor):
        """Like TorchRec's, it counts codes and not bytes, and only a view gives its bytes."""

        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, data):
            shape = len(data), data.shape[1] * 8 // num_bits
            tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.uint8)
            tensor.bytes = data
            return tensor

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments, options=None):
            if function is not torch.ops.aten.view.dtype:
                raise NotImplementedError(function)
            return arguments[0].bytes

    Packed.__name__ = f"UInt{num_bits}Tensor"
    module, expected = fbgemm_rows(normal(9, 16), f"INT{num_bits}", 16)
    ((data, _),) = module.split_embedding_weights(split_scale_shifts=False)
    jembed.load_tables({"weight": Packed(data)}, model := one_table(normal(9, 16)))
    assert_close(model.embedding[...], expected)

    def without_a_process_group(parts):
        """As TorchRec shards a table for inference."""
        places = [sharded.ShardMetadata(list(at), list(p.shape), "cpu") for at, p in parts.items()]
        size = torch.Size(np.add(places[-1].shard_offsets, places[-1].shard_sizes).tolist())
        return sharded.ShardedTensorBase._init_from_local_shards_and_global_metadata(
            list(map(sharded.Shard, parts.values(), places)),
            sharded.ShardedTensorMetadata(places, size, sharded.TensorProperties(torch.uint8)),
        )

    ((codes, scales, biases),) = module.split_embedding_weights_with_scale_bias(2)
    state = {"weight_qscale": scales, "weight_qbias": biases}
    by_rows = without_a_process_group({(0, 0): Packed(codes[:4]), (4, 0): Packed(codes[4:])})
    jembed.load_tables({"weight": by_rows, **state}, model := one_table(normal(9, 16)))
    assert_close(model.embedding[...], expected)
    halves = dict(zip([(0, 0), (0, 8)], map(Packed, codes.chunk(2, dim=1)), strict=True))
    with pytest.raises(ValueError, match="its columns are sharded"):
        jembed.load_tables({"weight": without_a_process_group(halves), **state}, model)


def test_distributed_tensors_whose_rows_are_all_here(torch, tmp_path):
    from torch.distributed._shard import sharded_tensor as sharded
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Shard

    def shard(rows, columns):
        part = torch.tensor(ROWS[rows, columns])
        place = sharded.ShardMetadata([rows.start, columns.start], list(part.shape), "rank:0/cpu")
        return sharded.Shard(part, place)

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh, whole = DeviceMesh("cpu", [0]), torch.tensor(ROWS)
        shards = [shard(slice(3, 9), slice(at, at + 2)) for at in (2, 0)]
        shards.append(shard(slice(0, 3), slice(0, 4)))
        metadata = sharded.ShardedTensorMetadata(
            [each.metadata for each in shards], whole.shape, sharded.TensorProperties(whole.dtype)
        )
        pieced = sharded.ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata)
        for tensor in (pieced, DTensor.from_local(whole, mesh, [Shard(0)])):
            jembed.load_tables({"weight": tensor}, model := blank())
            assert_equal(model.embedding[...], ROWS)
        part = DTensor.from_local(whole[:5], mesh, [Shard(0)], shape=whole.shape, stride=(4, 1))
        for tensor in (part, DTensor.from_local(whole, mesh, [Partial()])):
            with pytest.raises(ValueError, match=r"cannot read 'weight'.*full_tensor"):
                jembed.load_tables({"weight": tensor}, blank())
    finally:
        torch.distributed.destroy_process_group()


def test_a_tensor_without_plain_values_matters_only_if_it_is_loaded(torch):
    rows = torch.tensor(ROWS)
    odd = {"meta device": rows.to("meta"), "to_dense": rows.to_sparse()}
    small = rows.to(torch.float8_e4m3fn)
    jembed.load_tables({"weight": small, "count": torch.tensor(1), **odd}, model := blank())
    assert_equal(model.embedding[...], small.float())
    for message, tensor in odd.items():
        with pytest.raises(ValueError, match=f"cannot read 'weight'.*{message}"):
            jembed.load_tables({"weight": tensor}, model)
