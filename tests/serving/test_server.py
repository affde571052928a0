"""`export` and `Server`: requests of any size, and files that are damaged."""

import dataclasses
import functools
import pickle
import shutil
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from served_models import FIRST_KEY, NUM_ROWS, WIDTH, Shop, Twin, answer, offloaded, request_of

import jembed
from jembed import Bags, Keys
from jembed.__main__ import main
from jembed._serving import _server

from meshes import make_mesh, needs_8_devices, sharded
from support import assert_close, assert_equal, f64, normal, on_cpu_only

ROWS = normal(9, 3)


def table(kind=jembed.Embed, **options):
    return kind(9, 3, embedding_init=ROWS, rngs=nnx.Rngs(0), **options)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    model, path = Shop(), tmp_path_factory.mktemp("shop") / "export"
    jembed.export(path, answer, model, request_of(3), extra={"day": 1})
    return model, path, jembed.Server(path)


def test_requests_of_many_sizes_share_a_few_programs(shop, caplog):
    (model, path, _), sizes = shop, [0, 1, 5, 6, 7, 8]
    server, twin = jembed.Server(path), Twin(model)
    with jax.log_compiles():
        for request in (request_of(size, seed) for size in sizes for seed in range(5)):
            assert_close(server(request), twin(request))
    assert caplog.text.count("Finished XLA compilation") == 2
    assert (server.version, server.extra) == (0, {"day": 1})


def test_a_server_has_its_devices_kernels_and_an_export_has_none(shop):
    _, path, server = shop
    plan, words = server._requests.pack((request := request_of(2),))
    server(request)
    program = server._version.programs[plan.padded].lower(words, *server._version.arrays).as_text()
    kernel = "jembed_pool" if jax.default_backend() == "cpu" else "mosaic_gpu"
    assert kernel in program
    assert not any(kernel.encode() in file.read_bytes() for file in path.glob("*/*.stablehlo"))


@needs_8_devices
def test_a_request_may_come_from_under_a_mesh(shop):
    for explicit in (False, True):
        with jax.set_mesh(make_mesh(4, explicit=explicit)):
            found = shop[2](request_of(2))
        assert_close(found, Twin(shop[0])(request_of(2)))


def test_the_exported_model_goes_on_as_it_was(shop):
    model, _, _ = shop
    assert not model.dropout.deterministic
    (slots,) = jembed.prefetch([Keys([FIRST_KEY], table=model.user)], model, train=False)
    assert_equal(model.user(slots), model.user.read([FIRST_KEY]))


def test_lists_and_other_forms_stand_for_a_request(shop):
    server, keys = shop[2], [FIRST_KEY + 1, 2**64 - 1]
    expected = Twin(shop[0])({"items": Bags.from_lists([[1, 2], []]), "user": Keys(keys)})

    class Request(NamedTuple):
        user: object
        items: object

    spare = Bags(jnp.array([1, 2, -5]), np.array([0, 2, 2], np.int16))
    assert_close(server({"items": [[1, 2], []], "user": keys}), expected)
    assert_close(server(Request(jembed.SplitKeys.from_keys(keys), spare)), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"other": 1}, TypeError, r"inputs\[0\] has .*'other'.*, but the export takes"),
        ({"user": Keys([1])}, ValueError, r"has the shape \[1, 2\], but the export needs \[2, 2\]"),
        ({"user": Keys([[1], [2]])}, ValueError, "needs 2 axes"),
        ({"user": Keys.from_lists([[1, 2], []])}, ValueError, "one key for each place"),
        ({"user": [0.5, 1.5]}, TypeError, "keys must be integers"),
        ({"items": [["a"], []]}, TypeError, r"in inputs\[0\]\['items'\], ids must be integers"),
        ({"items": np.zeros((2, 2), int)}, TypeError, "must be Bags"),
        ({"items": Bags([1], [0, 1, 1], [2.0])}, TypeError, "weights is given"),
        ({"items": Bags([1], [0, 1, 5])}, ValueError, "past the end of 1 ids"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(shop, change, error, message):
    with pytest.raises(error, match=message):
        shop[2](request_of(2) | change)


def test_bad_ids_follow_their_tables_policy(shop, tmp_path):
    bad = {"items": [[3], [4, NUM_ROWS]], "user": [0, 0]}
    with pytest.warns(jembed.BadIdWarning, match=r"'item' has 3,000 rows, but ids\[2\] \(in bag 1"):
        assert_close(shop[2](bad), Twin(shop[0]).items[3:5])
    with pytest.warns(jembed.BadIdWarning, match=r"offsets\[1\]"):  # The padding has such a place.
        assert_equal(shop[2](bad | {"items": Bags([3, 4], [0, 3, 2])}), np.zeros((2, WIDTH)))

    jembed.export(tmp_path, lambda t, ids: t(ids - 1), table(out_of_range="error"), [1, 2])
    server = jembed.Server(tmp_path)
    refuse = functools.partial(pytest.raises, IndexError, match=r"9 rows, but ids\[2\] is 9")
    with refuse():
        server([1, 2, 10])
    with pytest.raises(ValueError, match="4,294,967,297, which does not fit in int32"):
        server([2**32 + 1])
    assert_equal(server([1, 9, 2]), ROWS[[0, 8, 1]])  # An id of 0 would be no padding here.
    with refuse():
        server([1, 2, 10])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Found:
    scores: jax.Array
    films: jembed.SplitKeys


@pytest.mark.large
def test_strings_payloads_and_top_k(tmp_path):
    titles = [f"film {n}" for n in range(9)]
    keys, films = (
        Keys.from_strings(titles).keys,
        jembed.Embed(None, 3, placement=offloaded(), rngs=nnx.Rngs(0)),
    )
    films.write(keys, ROWS)

    def recommend(films, seen, liked, options):
        rows = films(seen) * seen.payload["stars"].astype(float)[:, None]
        queries = jembed.segment_sum(rows, offsets=seen.offsets) + films(liked)
        queries = jnp.where(options["flip"][:, None], -queries, queries) * options["scale"]
        return Found(*films.top_k(queries, 2, exclude=seen)), seen.positions

    def history(lists):
        stars = np.arange(1, 1 + sum(map(len, lists)), dtype=np.int8)
        return Keys.from_strings([[titles[n] for n in x] for x in lists], payload={"stars": stars})

    options = {"flip": [True, False], "scale": 1.0}
    jembed.export(tmp_path, recommend, films, history([[0], [1, 2]]), Keys(keys[:2]), options)
    options = {"flip": [False, True, False], "scale": 2}
    found, positions = jembed.Server(tmp_path)(history([[4, 5], [], [6]]), titles[:3], options)

    rows = f64(ROWS)
    scores = (
        2 * np.array([rows[4] + 2 * rows[5] + rows[0], -rows[1], 3 * rows[6] + rows[2]]) @ rows.T
    )
    scores[[0, 0, 2], [4, 5, 6]] = -np.inf
    assert found["films"].tolist() == keys[np.argsort(-scores)[:, :2]].tolist()
    assert_close(found["scores"], -np.sort(-scores)[:, :2])
    assert positions.tolist() == [0, 1, 0]


@pytest.mark.large
def test_attention_with_a_bias_from_the_payload(tmp_path):
    def attend(embed, bags):
        rows, times = embed(bags)[:, None], bags.payload["time"]
        bias = lambda i, j: (times[j] - times[i]).astype(np.float32)
        return jembed.jagged_attention(rows, rows, rows, bags, max_length=3, bias=bias)[:, 0]

    def history(lists):
        return Bags.from_lists(lists, payload={"time": [[2 * i for i in x] for x in lists]})

    jembed.export(tmp_path, attend, table(), history([[1, 2], [3]]))
    server, lists, expected = jembed.Server(tmp_path), [[4, 0, 5], [], [7, 8]], []
    for ids in (np.array(bag[: n + 1]) for bag in lists for n in range(len(bag))):
        weights = np.exp(f64(ROWS[ids]) @ ROWS[ids[-1]] / np.sqrt(3) + 2 * (ids - ids[-1]))
        expected.append(weights @ ROWS[ids] / weights.sum())
    assert_close(server(history(lists)), expected)
    with pytest.warns(jembed.BadIdWarning, match="max_length"):
        server(history([[1, 2, 3, 4], [], []]))


@pytest.mark.large
def test_ngrams_and_a_precision_for_each_table(tmp_path):
    hasher = jembed.NgramHasher(5, max_order=2, num_heads=1, base_size=7)
    tables = {
        "pairs": jembed.Table(9, 3, embedding_init=ROWS, mode=None, padding_id=-1),
        "words": jembed.Table(9, 3, embedding_init=ROWS, out_of_range="error"),
    }
    model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    function = lambda model, x: model({"pairs": hasher(x, 0)[..., 0], "words": x})
    tokens, dtype = np.array([[1, 2, 3], [4, 0, 1], [2, 2, 2]]), {"words": "float8", ...: "int4"}
    jembed.export(tmp_path, function, model, tokens[:2], dtype=dtype)
    server, expected = jembed.Server(tmp_path), function(jembed.quantize(model, dtype), tokens)
    jax.tree.map(assert_close, server(tokens), expected)
    with pytest.warns(jembed.BadIdWarning, match="NgramHasher"):
        server(tokens + 1)
    with pytest.raises(IndexError, match="'words' has 9 rows"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The hasher may or may not have its turn.
        server(tokens + 5)


@pytest.mark.large
def test_symbolic_shapes_and_features_of_one_capacity(tmp_path):
    def function(embed, items, actions, ids, weights):
        return embed(items) + embed(actions), embed(ids).sum(axis=1) @ weights

    (size,), bags = jax.export.symbolic_shape("size"), Bags.from_lists([[1, 2], [3]])
    types = jax.ShapeDtypeStruct((size, 2), np.int32), jax.ShapeDtypeStruct((3,), np.float32)
    jembed.export(tmp_path, function, table(), bags, bags, *types)
    rows, sums = jembed.Server(tmp_path)([[4], [5]], [[6], [7]], [[0, 1]] * 3, [1, 1, 0])
    assert_close(rows, ROWS[[4, 5]] + ROWS[[6, 7]])
    assert_close(sums, [ROWS[:2, :2].sum()] * 3)


def ranks(table, bags):
    """Copies of the first id move no other if that comes last."""
    return jnp.argsort(-table(bags.ids)[:, 0])


@pytest.mark.parametrize(
    ("function", "example", "cause"),
    [
        (lambda t, ids: jax.nn.softmax(t(ids), axis=0), [1], "reduce_max at .*test_server.py"),
        (lambda t, ids: jax.lax.top_k(t(ids)[:, 0], 1)[1], [1], "top_k at"),
        (lambda t, ids: t(ids)[::-1], [1], "the result is different"),
        (ranks, Bags.from_lists([np.argsort(ROWS[:, 0])]), "the result is different"),
        (lambda t, bags: 100 + t(bags).mean(axis=0), Bags.from_lists([[1, 2]]), "is different"),
    ],
)
def test_padding_that_would_change_an_answer_is_refused(tmp_path, function, example, cause):
    with pytest.raises(ValueError, match=f"padding a request would change.*{cause}.*pad=False"):
        jembed.export(tmp_path, function, table(), example)
    with pytest.raises(FileNotFoundError):
        jembed.Server(tmp_path)


@pytest.mark.large
def test_without_padding_such_a_function_is_right(tmp_path):
    function = lambda t, bags: t(bags).mean(axis=0)
    jembed.export(tmp_path, function, table(jembed.EmbeddingBag), Bags([1], [0, 1]), pad="capacity")
    assert_close(jembed.Server(tmp_path)([[1, 2], [3], []]), ROWS[1:4].sum(axis=0) / 3)


@pytest.mark.large
def test_candidates_may_be_ranked_along_the_first_axis(tmp_path):
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n", constraints=["n >= 5"]), np.int32)
    function = lambda t, ids: jax.lax.top_k(t(ids)[:, 0], 5)[1]
    jembed.export(tmp_path, function, table(), ids, pad="capacity")
    server = jembed.Server(tmp_path)
    assert_equal(server(np.arange(7)), np.argsort(-ROWS[:7, 0])[:5])
    with pytest.raises(ValueError, match=r"^[^/]*cannot take these sizes: [^/]*5[^/]*$"):
        server([1, 2])


@pytest.mark.host_only
def test_what_cannot_be_exported_is_refused(tmp_path):
    export = functools.partial(jembed.export, tmp_path, lambda t, ids: t(ids))
    with pytest.raises(TypeError, match="an NNX module"):
        export(ROWS, [1])
    with pytest.raises(TypeError, match="has no values"):
        export(nnx.eval_shape(table), [1])
    with pytest.raises(TypeError, match=r"Keys\.from_strings"):
        export(table(), ["a"])
    collection = jembed.EmbeddingCollection({"a": jembed.Table(3, 2)}, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="as it was before prefetch and pack"):
        export(collection, collection.pack({"a": [[1]]}))
    with pytest.raises(ValueError, match="other than its first varies"):
        export(table(), jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, length"), np.int32))
    with pytest.raises(ValueError, match="as long as a virtual table"):
        jembed.export(tmp_path, lambda model: model.user.embedding.get_value(), Shop())
    jembed.save(tmp_path, table())
    with pytest.raises(jembed.CheckpointError, match="a checkpoint, which an export would replace"):
        export(table(), [1])
    with pytest.raises(
        jembed.CheckpointError, match=r"a checkpoint\. Read it with jembed\.restore"
    ):
        jembed.Server(tmp_path)


@pytest.mark.host_only
def test_a_server_is_not_taken_to_another_process(shop):
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(shop[2])
    (forked := jembed.Server(shop[1])).leave_to_parent()
    with pytest.raises(RuntimeError, match="Make it in each worker"):
        forked(request_of(1))


@on_cpu_only
@pytest.mark.host_only
@pytest.mark.parametrize("memory", [None, "mapped"])
def test_any_cut_changed_or_missing_file_is_refused(shop, tmp_path, memory):
    copy = shutil.copytree(shop[1], tmp_path / "copy")
    files = [file for file in copy.rglob("[!.]*") if file.is_file()]
    assert len(files) == 7 and main(["inspect", str(copy), "--verify"]) == 0
    for file in files:
        data = file.read_bytes()
        changed = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (0, len(data) - 1)]
        for damaged in (data[:-1], data + b"0", *changed, None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises((jembed.CheckpointError, FileNotFoundError)) as caught:
                jembed.Server(copy, memory)
            assert caught.type is jembed.CheckpointError or file.name == "jembed.json"
            assert main(["inspect", str(copy), "--verify"]) == 1
        file.write_bytes(data)
    for file in copy.glob("*/rows.*"):  # as a download leaves them that has only made room
        file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(jembed.CheckpointError, match="wrong checksum"):
        jembed.Server(copy, memory)


@on_cpu_only
def test_a_mapped_file_that_is_not_checked_yet_gives_no_wrong_answer(shop, tmp_path, monkeypatch):
    """The thread that checks it all never gets its turn here."""
    monkeypatch.setattr(_server, "MOST_CHECKED_AT_ONCE", 0)
    monkeypatch.setattr(_server, "_check_file", lambda *_: None)
    copy, twin = shutil.copytree(shop[1], tmp_path / "copy"), Twin(shop[0])
    file, request = (
        copy / "save-1/rows.bin",
        {"items": Bags([2000], [0, 1]), "user": Keys([FIRST_KEY])},
    )
    data = file.read_bytes()
    entry = data.index(np.int64(FIRST_KEY).tobytes())
    rows = (data.index(x.astype("f4").tobytes()) for x in (twin.items[2000], twin.users[FIRST_KEY]))
    for at in (0, *rows, entry, len(data) - 4096):
        file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        server = jembed.Server(copy, "mapped")
        if at == 0:  # The request does not read this page.
            assert_close(server(request), twin(request))
        ask = functools.partial(server, request)
        for call in (ask if at else server.verify, ask):
            with pytest.raises(jembed.CheckpointError, match=f"at byte {at // 4096 * 4096:,}"):
                call()


@on_cpu_only
@pytest.mark.host_only
@pytest.mark.large
def test_a_mapped_file_may_be_replaced_by_an_export_but_not_written_to(tmp_path):
    rows = normal(2000, 4)
    export = functools.partial(jembed.export, tmp_path, lambda t, ids: t(ids), pad=False)
    export(model := jembed.Embed(2000, 4, embedding_init=rows, rngs=nnx.Rngs(0)), [1])
    old = jembed.Server(tmp_path, "mapped")
    model.write([5], np.ones((1, 4)))
    export(model, [1])
    assert_equal(old([5]), rows[5:6])
    new = jembed.Server(tmp_path, "mapped")
    (tmp_path / "save-2/rows.bin").write_bytes(b"")
    with pytest.raises(jembed.CheckpointError, match="was written to while it was mapped"):
        new([5])


@pytest.mark.large
def test_an_export_with_x64_runs_without_it(tmp_path):
    with jax.enable_x64(True):
        function = lambda t, ids, times: (t(ids), times + 1)
        jembed.export(tmp_path, function, table(), [1, 2], np.array([2**40, 1]))
    rows, times = jembed.Server(tmp_path)([3], [2**50])
    assert_equal(rows, ROWS[3:4])
    assert times.tolist() == [2**50 + 1]


@needs_8_devices
@pytest.mark.large
def test_sharded_and_stacked_tables_and_a_tied_head(tmp_path):
    with jax.set_mesh(make_mesh(4)):
        words = table(placement=sharded(jembed.sharding.RowWise("x")))
    layers = nnx.vmap(lambda _: table())(np.zeros(2))
    layers.embedding[...] *= np.array([1, 10], np.float32)[:, None, None]
    model = nnx.Dict(words=words, layers=layers)

    @jembed.without_table_copies
    def function(model, ids):
        add = lambda rows, layer: (rows + layer(ids), None)
        return model.words.attend(jax.lax.scan(add, model.words(ids), model.layers)[0])

    jembed.save(tmp_path / "base", model)
    jembed.export(tmp_path / "export", function, model, [1, 2])
    server = jembed.Server(tmp_path / "export", "pinned_host")
    assert_close(server([3, 4, 8]), 12 * f64(ROWS[[3, 4, 8]]) @ ROWS.T)
    layers.embedding[...] = layers.embedding[...].at[1, 4].set(0)
    server.apply_delta(jembed.save_delta(tmp_path / "1", model, since=tmp_path / "base").path)
    assert_close(server([3, 4, 8]), f64(ROWS[[3, 4, 8]]) * [[12], [2], [12]] @ ROWS.T)
