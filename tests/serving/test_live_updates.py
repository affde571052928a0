"""A served copy takes deltas in place while other threads look up."""

import contextlib
import functools
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed import Keys, Placement, SplitKeys, Table
from jembed._tables import _readers

WIDTH, ROWS, DELTAS, FRESH = 512, 2100, 6, 60
"""Such a table is large enough to be donated, and the virtual one has to grow on the way."""
DRAM = Placement(memory=jembed.Offload("dram", cache_rows=8))
IDS = np.arange(0, ROWS, 100)
KEYS = np.arange(ROWS - 3 * FRESH, ROWS + 2 * FRESH * DELTAS, FRESH // 2) << 33


def build():
    rngs, tables = nnx.Rngs(0), {"keyed": Table(None, WIDTH, mode=None, placement=DRAM)}
    return nnx.Dict(
        plain=jembed.Embed(ROWS, WIDTH, rngs=rngs),
        keyed=jembed.Embed(None, WIDTH, placement=DRAM, rngs=rngs),
        many=jembed.EmbeddingCollection(tables, rngs=rngs),
    )


def keys_at(version):
    """Each delta deletes keys, whose rows new keys take, and changes all the others in `KEYS`."""
    numbers = np.arange(ROWS + 2 * FRESH * version)
    return numbers[(numbers < ROWS - FRESH) | (numbers >= ROWS + FRESH * (version - 1))] << 33


def version_in(rows, is_keyed):
    version = int(np.max(rows)) - 1
    is_present = np.isin(KEYS, keys_at(version)) if is_keyed else np.ones(IDS.size, bool)
    assert np.array_equal(rows, np.broadcast_to((version + 1.0) * is_present[:, None], rows.shape))
    return version


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    folder, model, paths = tmp_path_factory.mktemp("live"), build(), []
    for version in range(DELTAS + 1):
        keys, before = keys_at(version), keys_at(version - 1) if version else KEYS[:0]
        written = np.union1d(np.setdiff1d(keys, before), np.intersect1d(keys, KEYS))
        model.plain.write(IDS, np.full((IDS.size, WIDTH), version + 1.0))
        for table in (model.keyed, model.many.tables["keyed"]):
            table.delete(np.setdiff1d(before, keys))
            table.write(written, np.full((written.size, WIDTH), version + 1.0))
        path = folder / str(version)
        jembed.save_delta(path, model, since=paths) if paths else jembed.save(path, model)
        paths.append(path)
    return paths


def restored(chain):
    served = jembed.for_serving(nnx.eval_shape(build))
    jembed.restore(chain[0], served)
    return served


@jax.jit
def all_at_once(model, ids, keys):
    return model.plain(ids), model.keyed(keys), model.many({"keyed": keys})["keyed"]


def compiled(served):
    plain, *keyed = all_at_once(served, IDS, SplitKeys.from_keys(Keys(KEYS)))
    (version,) = {version_in(plain, False), *(version_in(rows, True) for rows in keyed)}
    return version


def eager(served):
    version_in(served.plain(IDS), False)
    version_in(jembed.bind_lookup(served.plain)(IDS), False)
    version_in(served.many({"keyed": Keys(KEYS)})["keyed"], True)
    version_in(served.many.tables["keyed"].read(KEYS), True)
    return version_in(served.keyed(Keys(KEYS)), True)


@pytest.mark.filterwarnings("error::jembed.PerformanceWarning")
def test_each_lookup_sees_the_tables_before_a_delta_or_after_it(chain, monkeypatch):
    for name in ("LEAST_PATIENCE_SECONDS", "MOST_PATIENCE_SECONDS"):
        monkeypatch.setattr(_readers, name, 20)  # A compilation may take long.
    served, is_over, seen = restored(chain), threading.Event(), threading.Condition()
    address, capacity = served.plain.embedding.unsafe_buffer_pointer(), len(served.keyed.embedding)
    versions = {}

    def serve(look_up):
        try:
            while not is_over.is_set():
                version = look_up(served)
                with seen:
                    assert version >= versions.get(threading.get_ident(), 0)
                    versions[threading.get_ident()] = version
                    seen.notify()
        finally:
            with seen:
                is_over.set()
                seen.notify()

    with ThreadPoolExecutor(3) as threads, contextlib.ExitStack() as stack:
        stack.callback(is_over.set)
        readers = [threads.submit(serve, each) for each in (compiled, compiled, eager)]
        for version, path in enumerate(chain):
            if version:
                jembed.apply_delta(path, served)
            with seen:
                seen.wait_for(lambda v=version: is_over.is_set() or [*versions.values()] == [v] * 3)
    for reader in readers:
        reader.result()
    assert served.plain.embedding.unsafe_buffer_pointer() == address
    assert len(served.keyed.embedding) > capacity


def test_an_array_that_something_keeps_is_copied_and_stays_valid(chain, monkeypatch):
    monkeypatch.setattr(_readers, "MOST_PATIENCE_SECONDS", 0.01)
    served = restored(chain)
    kept = served.plain.embedding[...]
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: version_in(served.plain(IDS), False)).result() == 0
        with pytest.warns(jembed.PerformanceWarning, match="keeps its array"):
            jembed.apply_delta(chain[1], served)
    assert (version_in(kept[IDS], False), version_in(served.plain(IDS), False)) == (0, 1)


def test_a_call_that_began_before_a_table_grew_finds_the_new_keys(chain):
    served = restored(chain)
    structure = jax.tree.structure(served)
    for path in chain[1:]:
        jembed.apply_delta(path, served)
    assert compiled(structure.unflatten(jax.tree.leaves(served))) == DELTAS


@pytest.mark.parametrize("has_reader", [True, False])
def test_a_clone_costs_one_copy(chain, monkeypatch, has_reader):
    monkeypatch.setattr(_readers, "MOST_PATIENCE_SECONDS", float("inf"))  # It must not need that.
    served = restored(chain)
    clone = nnx.clone(served)
    with ThreadPoolExecutor(1) as thread, pytest.warns(jembed.PerformanceWarning) as caught:
        if has_reader:
            assert thread.submit(lambda: version_in(served.plain(IDS), False)).result() == 0
        jembed.apply_delta(chain[1], served)
        address = served.plain.embedding.unsafe_buffer_pointer()
        jembed.apply_delta(chain[2], served)
    assert len(caught) == 1 and served.plain.embedding.unsafe_buffer_pointer() == address
    assert (compiled(clone), compiled(served)) == (0, 2)


def with_dense_weights():
    """JAX flattens these in the order of their names."""
    zeros = lambda: nnx.Param(jnp.zeros(1))
    table = jembed.Embed(3, 1, embedding_init=np.zeros((3, 1)), rngs=nnx.Rngs(0))
    return nnx.Dict(a=zeros(), b=zeros(), table=table, z=zeros())


@pytest.fixture(scope="module")
def dense_chain(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("dense"), with_dense_weights()
    paths = [jembed.save(folder / "0", model).path]
    for version in range(1, 21):
        model.table.write([1], [[version]])
        for weight in (model.a, model.b, model.z):
            weight[...] += 1
        paths.append(jembed.save_delta(folder / str(version), model, since=paths).path)
    return paths


def quantized(model):
    return jembed.quantize(model, "float32")


@pytest.mark.parametrize(
    ("freeze", "keeps"),
    [
        (jembed.for_serving, id),
        pytest.param(jembed.for_serving, nnx.clone, marks=pytest.mark.large),
        pytest.param(quantized, id, marks=pytest.mark.large),
        pytest.param(quantized, nnx.clone, marks=pytest.mark.large),
    ],
)
def test_an_answer_has_the_dense_weights_of_its_rows(dense_chain, request, freeze, keeps):
    answer = jax.jit(lambda m: jnp.concatenate([m.a[...], m.b[...], m.table([1])[0], m.z[...]]))
    served, is_over, has_begun = freeze(with_dense_weights()), threading.Event(), threading.Event()
    jembed.restore(dense_chain[0], served)
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-4)

    def serve():
        answers = set()
        while not is_over.is_set():
            answers.add(tuple(answer(served).tolist()))
            has_begun.set()
        return answers

    with ThreadPoolExecutor(2) as threads, contextlib.ExitStack() as stack:
        stack.callback(is_over.set)
        readers = [threads.submit(serve) for _ in range(2)]
        assert has_begun.wait(60)
        for path in dense_chain[1:]:
            kept = keeps(served)  # noqa: F841
            jembed.apply_delta(path, served)
    answers = set().union(*(reader.result() for reader in readers))
    assert len(answers) > 1 and all(len(set(each)) == 1 for each in answers), answers


def test_a_served_models_dense_weights_are_still_parameters():
    served = pickle.loads(pickle.dumps(jembed.for_serving(with_dense_weights())))
    assert list(nnx.state(served, nnx.Param)) == ["a", "b", "z"]
    optimizer = nnx.Optimizer(served, optax.sgd(1.0, momentum=0.5), wrt=nnx.Param)
    optimizer.update(served, nnx.grad(lambda model: model.a[...].sum())(served))
    assert served.a[...].tolist() == [-1]


def test_an_array_outside_a_variable_is_not_changed_under_other_threads(tmp_path):
    (model := with_dense_weights()).scale = jnp.ones(1)
    served, base = jembed.for_serving(model), jembed.save(tmp_path / "base", model).path
    same = jembed.save_delta(tmp_path / "same", model, since=base).path
    model.scale += 1
    changed = jembed.save_delta(tmp_path / "changed", model, since=[base, same]).path
    with ThreadPoolExecutor(1) as thread:
        thread.submit(served.table, [1]).result()
        jembed.apply_delta(same, served)
        with pytest.raises(jembed.CheckpointError, match=r"model\.scale.*in an nnx\.Variable"):
            jembed.apply_delta(changed, served)
    jembed.apply_delta(changed, served)
    assert served.scale.tolist() == [2]


def test_a_call_of_nnx_jit_cannot_undo_a_delta(dense_chain):
    served = jembed.for_serving(with_dense_weights())
    has_begun, is_applied = threading.Event(), threading.Event()
    jembed.restore(dense_chain[0], served)

    @nnx.jit
    def answer(model):
        has_begun.set()
        assert is_applied.wait(60)
        return model.table([1])

    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(answer, served)
        assert has_begun.wait(60)
        jembed.apply_delta(dense_chain[1], served)
        is_applied.set()
        assert call.result().tolist() == [[0]]
        assert (served.a[...].tolist(), answer(served).tolist()) == ([1], [[1]])
        jembed.apply_delta(dense_chain[2], served)
        thread.submit(nnx.update, served, nnx.State({"a": nnx.Param(jnp.full(1, 9.0))})).result()
    assert served.a[...].tolist() == [9]
