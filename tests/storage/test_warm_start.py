"""Loading a checkpoint into a model that has changed."""

import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from saved_models import RULES, TX, Model, bits, make, one_table, rows_of, train

import jembed
from jembed import CheckpointError, Keys, Table, optim
from jembed._blocks import _table_rows
from jembed.sharding import RowWise

from meshes import make_mesh, needs_8_devices, sharded
from support import assert_close, assert_equal, normal

pytestmark = pytest.mark.standard_promotion
DRAM = jembed.Placement(memory=jembed.Offload("dram", cache_rows=4))
ROWS, GRADIENT = normal(9, 2), normal(12, 2)
RULE = optim.adam(0.1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, optimizer = make()
    train(model, optimizer, range(2))
    path = tmp_path_factory.mktemp("saved")
    jembed.save(path, model, optimizer, extra="Monday")
    return path, model, optimizer


def test_an_unchanged_model_is_restored(saved):
    report = jembed.warm_start(saved[0], *(copy := nnx.eval_shape(make)))
    assert bits(*copy) == bits(*saved[1:])
    assert (report.differences, report.extra) == ({}, "Monday")


def test_every_change_at_once(saved):
    path, old, old_optimizer = saved
    model, rngs = Model(1, num_users=40), nnx.Rngs(2)
    tables = {"shops": Table(5, 8), "movies": Table(20, 8), "tags": Table(13, 8)}
    model.items = jembed.EmbeddingCollection(tables, rngs=rngs)
    model.top = nnx.Dict(out=model.head, more=nnx.Linear(1, 1, use_bias=False, rngs=rngs))
    del model.head
    optimizer = jembed.Optimizer(
        model, TX, sparse=RULES | {"tags": optim.adagrad(1.0, initial_accumulator_value=0.5)}
    )
    first, first_kernel = rows_of(model), np.array(model.top.more.kernel[...])

    rename = {"items.films": "items.movies", "head": "top.out"}
    report = jembed.warm_start(path, model, optimizer, rename=rename)
    assert str(report).splitlines() == [
        "items.genres: the saved table of 3 × 8 float32 is left out",
        "items.movies: it was saved as 'items.films'; it shrank from 29 to 20 rows, and the rest"
        " are left out",
        "items.shops: a new table of 5 × 8 float32 keeps its initial values",
        "items.tags: its rows are converted from bfloat16 to float32; its rule was from_optax, and"
        " is adagrad; its optimizer state starts afresh (it was rule.0.mu, rule.0.nu, and is"
        " rule.accumulator)",
        "top.more.kernel: a new float32[1, 1] array keeps its initial values",
        "top.out.bias: it was saved as 'head.bias'",
        "top.out.kernel: it was saved as 'head.kernel'",
        "users: it grew from 37 to 40 rows, and the new ones keep their initial values",
    ]
    assert (report.added, report.dropped) == (("items.shops", "top.more.kernel"), ("items.genres",))

    before, after = rows_of(old), rows_of(model)
    assert_equal(after["users"], np.concatenate([before["users"], first["users"][37:]]))
    assert_equal(after["movies"], before["films"][:20])
    assert_equal(after["tags"], before["tags"].astype(np.float32))
    assert_equal(after["shops"], first["shops"])
    assert bits(model.top.out, model.words, model.dropout) == bits(old.head, old.words, old.dropout)
    assert_equal(model.top.more.kernel[...], first_kernel)

    def slot(optimizer, table, name):
        return np.asarray(optimizer.table_states[table].slots[name][...])

    for name in old_optimizer.table_states["users"].slots:
        expected = np.pad(slot(old_optimizer, "users", name), ((0, 3), (0, 0)))
        assert_equal(slot(optimizer, "users", name), expected)
    expected = np.r_[np.zeros(5), slot(old_optimizer, "items.films", "accumulator")[:20]]
    assert_equal(slot(optimizer, "items.shops", "accumulator"), expected)
    assert (slot(optimizer, "items.tags", "accumulator") == 0.5).all()
    counts = {name: int(state.count[...]) for name, state in optimizer.table_states.items()}
    assert counts == {"users": 2, "items.shops": 2, "items.tags": 0}
    adam, old_adam = optimizer.opt_state[0], old_optimizer.opt_state[0]
    assert bits(adam.nu["top"]["out"], adam.mu["words"]) == bits(
        old_adam.nu["head"], old_adam.mu["words"]
    )
    assert not adam.nu["top"]["more"]["kernel"][...].any()
    assert int(adam.count[...]) == int(optimizer.step[...]) == 2


def adagrad_step(embed, optimizer, count):
    """Moves the first `count` rows along GRADIENT."""
    ids = [Keys(np.arange(count)[start : start + 3]) for start in range(0, count, 3)]
    for number, batch in enumerate(jembed.prefetch(ids, embed, optimizer)):
        loss = lambda embed, batch=batch, at=3 * number: (
            embed(batch) * GRADIENT[at : at + 3]
        ).sum()
        optimizer.update(embed, jembed.grad(loss)(embed))


def table_of(num_rows, placement, seed, rule=None):
    embed = jembed.Embed(num_rows, 2, placement=placement, rngs=nnx.Rngs(seed))
    return embed, jembed.Optimizer(embed, TX, sparse=rule or optim.adagrad(1.0, eps=1e-12))


@pytest.mark.parametrize(
    ("source", "target", "num_rows"),
    [
        (None, DRAM, 12),
        (DRAM, DRAM, 12),
        (DRAM, None, 6),
        (None, DRAM, None),
        pytest.param(DRAM, sharded(RowWise("x")), 12, marks=needs_8_devices),
    ],
)
def test_training_goes_on_in_another_place(tmp_path, monkeypatch, source, target, num_rows):
    monkeypatch.setattr(_table_rows, "BLOCK_BYTES", 100)
    old = table_of(9, source, 0)
    old[0].write(np.arange(9), ROWS)
    adagrad_step(*old, 9)
    jembed.save(tmp_path, *old)
    size = num_rows or 9
    with jax.set_mesh(make_mesh(2) if target not in (None, DRAM) else None):
        new = table_of(num_rows, target, 1)
        jembed.warm_start(tmp_path, *new)
        adagrad_step(*new, size)
        found = new[0].read(np.arange(size))
    # Adagrad's first step along a gradient has the size 1, and its second 1 / √2.
    expected = np.array(table_of(max(size, 9), None, 1)[0].embedding[...])
    expected[:9] = ROWS - np.sign(GRADIENT[:9]) / np.sqrt(2)
    assert_close(found, (expected - np.sign(GRADIENT[: len(expected)]))[:size])


def test_a_virtual_table_takes_another_rule_and_keeps_its_ages(tmp_path):
    old = table_of(None, DRAM, 0, optim.adam(0.1))
    adagrad_step(*old, 9)
    jembed.save(tmp_path, *old)
    new = table_of(None, DRAM, 1)
    assert "starts afresh" in jembed.warm_start(tmp_path, *new).differences["embedding"]
    adagrad_step(*new, 3)
    assert_close(new[0].read([0, 1, 2]), old[0].read([0, 1, 2]) - np.sign(GRADIENT[:3]))
    assert new[0].evict(unseen_for=2) == 3
    with pytest.raises(CheckpointError, match=r"saved as virtual × 2 float32, but is 9 × 2"):
        jembed.warm_start(tmp_path, one_table(ROWS))


def test_another_tx_takes_none_of_the_old_state(saved):
    model = Model(1)
    optimizer = jembed.Optimizer(model, optax.rmsprop(0.1, bias_correction=True), sparse=RULES)
    first = bits(optimizer.opt_state)
    assert list(jembed.warm_start(saved[0], model, optimizer).differences) == [
        "(optimizer)",
        "words",
    ]
    assert bits(optimizer.opt_state) == first and bits(model) == bits(saved[1])


def test_a_bare_table_may_become_a_frozen_part_of_a_model(tmp_path):
    jembed.save(tmp_path, one_table(ROWS))
    model = nnx.Dict(item=jembed.quantize(one_table(np.ones((10, 2), "f4"))))
    report = jembed.warm_start(
        tmp_path, model, jembed.Optimizer(model, TX), rename={"embedding": "item"}
    )
    np.testing.assert_allclose(model.item.read(np.arange(10)), [*ROWS, [1, 1]], atol=1e-5)
    assert report.differences["(optimizer)"] == "none was saved, so it starts afresh"


def test_what_cannot_be_meant_is_refused_before_any_change(saved, tmp_path):
    path, model = saved[0], Model(1)

    def assert_refused(message, error=CheckpointError, *, path=path, optimizer=None, **rename):
        before = bits(model)
        with pytest.raises(error, match=message):
            jembed.warm_start(path, model, optimizer, rename=rename)
        assert bits(model) == before

    assert_refused("rename has 'user', but the checkpoint has only", user="users")
    assert_refused("would make 'word' of 'words', but the model has only", words="word")
    assert_refused("leaves both 'users' and 'words'", words="users")
    assert_refused("must map saved paths", TypeError, words=1)
    assert_refused("no path in common", **{"": None})
    assert_refused("the optimizer is at step 2", ValueError, optimizer=saved[2])
    block = max(shutil.copytree(path, tmp_path / "cut").glob("*/*.safetensors"))
    block.write_bytes(block.read_bytes()[:-1])
    assert_refused("cut short", path=tmp_path / "cut")
    model.words = jembed.Embed(11, 9, rngs=nnx.Rngs(0))
    assert_refused(r"is 11 × 9 float32. To start it afresh, pass rename={'words': None}")
    model.head = nnx.Linear(9, 1, rngs=nnx.Rngs(0))
    assert_refused(r"'head.kernel' was saved as a float32\[8, 1\] array, but is a", words=None)
    model.head = nnx.Linear(8, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert jembed.warm_start(path, model, rename={"words": None}).added == ("words",)
    assert_equal(model.head.kernel[...], saved[1].head.kernel[...].astype(jnp.bfloat16))
    with pytest.raises(TypeError, match="'users' has no values"):
        jembed.warm_start(path, nnx.eval_shape(lambda: Model(num_users=38)))


@pytest.mark.parametrize(
    ("rows", "placement", "said", "untrained"),
    [
        (9, None, "the other ids take this table's initial values", 3),
        (None, DRAM, "its 1 saved ids are its keys.*the other ids have no row", 0),
        (2**32, DRAM, "the other ids take this table's initial values", 3),
    ],
    ids=["resident", "virtual", "another initializer"],
)
def test_the_rows_that_a_huge_table_has_not_saved_are_named(
    tmp_path, rows, placement, said, untrained
):
    def table(rows, first, placement):
        init = nnx.initializers.constant(first)
        return jembed.Embed(rows, 2, embedding_init=init, placement=placement, rngs=nnx.Rngs(0))

    (old := table(2**32, 1, DRAM)).write([7], ROWS[:1])
    jembed.save(tmp_path, old)
    assert not jembed.warm_start(tmp_path, table(2**32, 1, DRAM)).differences
    report = jembed.warm_start(tmp_path, new := table(rows, 3, placement))
    assert re.search(said, report.differences["embedding"])
    assert_equal(new.read([7, 8]), [ROWS[0], [untrained] * 2])


@needs_8_devices
def test_a_changed_rule_sharding_or_store_is_named(tmp_path):
    def differences(rule=RULE, placement=DRAM):
        model = one_table(ROWS, placement=placement)
        report = jembed.warm_start(tmp_path, model, jembed.Optimizer(model, TX, sparse=rule))
        return report.differences.get("embedding")

    model = one_table(ROWS, placement=DRAM)
    jembed.save(tmp_path, model, jembed.Optimizer(model, TX, sparse=RULE))
    assert differences() is None
    assert differences(optim.lamb(0.1)) == "its rule was adam, and is lamb"
    assert differences(optim.adam(0.2)) == "its rule's learning_rate was 0.1, and is 0.2"
    on_disk = jembed.Placement(memory=jembed.Offload("ssd", cache_rows=4))
    assert differences(placement=on_disk) == "its memory was dram, and is ssd"
    by_rows = sharded(RowWise("model"), device=jax.make_mesh((2,), ("model",)))
    assert re.fullmatch(
        r"it is no longer offloaded; its sharding was none, and is RowWise.*{'model': 2}",
        differences(placement=by_rows),
    )


@needs_8_devices
@pytest.mark.parametrize(
    ("old_size", "placement"), [(9, None), (9, DRAM), (None, sharded(RowWise("x")))], ids=str
)
def test_rows_and_their_state_follow_a_remapping(tmp_path, monkeypatch, old_size, placement):
    def build(size, placement, seed):
        model = nnx.Dict(word=jembed.Embed(size, 2, placement=placement, rngs=nnx.Rngs(seed)))
        return model, jembed.Optimizer(model, TX, sparse=optim.adagrad(0.1))

    monkeypatch.setattr(_table_rows, "BLOCK_BYTES", 64)
    (old, optimizer), ids = build(old_size, DRAM, 0), np.arange(9) << (0 if old_size else 40)
    old.word.write(ids, ROWS)
    optimizer.write_state("word", ids, {"accumulator": ROWS**2})
    jembed.save(tmp_path, old, optimizer)
    sources = np.array([8, -1, 0, 3, 3, 3, 3, 3, -1, 1, 7])
    remap, is_new = {"word": np.where(sources < 0, -1, ids[sources])}, sources[:, None] < 0
    with jax.set_mesh(make_mesh(2) if old_size is None else None):
        model, optimizer = build(11, placement, 1)
        first = np.asarray(model.word.read(np.arange(11)))
        report = jembed.warm_start(tmp_path, model, optimizer, remap=remap)
        assert_equal(model.word.read(np.arange(11)), np.where(is_new, first, ROWS[sources]))
        state = optimizer.read_state("word", np.arange(11))["accumulator"]
    assert_equal(state, np.where(is_new, 0, ROWS[sources] ** 2))
    assert "remapped, and 2 new ones keep" in str(report)


def test_a_remapping_that_does_not_fit_is_refused(tmp_path):
    jembed.save(tmp_path, nnx.Dict(word=one_table(ROWS)))
    build = lambda: nnx.Dict(word=jembed.Embed(2, 2, rngs=nnx.Rngs(0)))
    model = build()
    for remap, message in [
        ({"word": [0]}, "which has 2 rows"),
        ({"word": [0, 9]}, "row 1 of 'word' the id 9"),
        ({"wor": [0, 1]}, "remap has 'wor', but"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            jembed.warm_start(tmp_path, model, remap=remap)
    assert bits(model) == bits(build())
    with pytest.raises(TypeError, match="has no values"):
        jembed.warm_start(tmp_path, nnx.eval_shape(build), remap={"word": [0, -1]})
    jembed.warm_start(tmp_path, model := nnx.eval_shape(build), remap={"word": [5, 0]})
    assert_equal(model.word.embedding[...], ROWS[[5, 0]])
