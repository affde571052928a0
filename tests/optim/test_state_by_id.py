"""An optimizer's state is read and written by id, and is never shown in another order."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from offload_support import offload  # noqa: F401

import jembed
from jembed import Keys, Offload, Placement, Table, optim, sharding
from jembed.optim._state import opened

from meshes import make_mesh, needs_8_devices, sharded
from support import assert_close, assert_equal, normal

pytestmark = [needs_8_devices, pytest.mark.standard_promotion]
SIZE, WIDTH = 11, 4
ROWS, SQUARES = normal(SIZE, WIDTH), normal(SIZE, WIDTH, seed=1) ** 2 + 1
IDS, ORDER = np.int32([9, 2, 2, 10, 5]), np.random.default_rng(0).permutation(SIZE)
ADAGRAD = optax.adagrad(0.5, eps=1e-12)
# What trains the table, its slot, and the slot's initial value.
TRAINERS = {
    "rule": (optim.adagrad(0.5), "accumulator", 0),
    "rowwise": (optim.rowwise_adagrad(0.5), "accumulator", 0),
    "from_optax": (optim.from_optax(ADAGRAD), "0.sum_of_squares", 0.1),
    "tx": ("tx", "0.sum_of_squares", 0.1),
    "dense": (None, "0.sum_of_squares", 0.1),
}
CACHE, STRIPES = Offload("dram", cache_rows=6), sharding.RowWise("x")
CASES = [
    *((trainer, {}) for trainer in ("rule", "dense")),
    ("rowwise", {"sharding": STRIPES}),
    *((trainer, {"memory": CACHE}) for trainer in ("rowwise", "tx")),
    ("rule", {"memory": "dram"}),
]
MORE_CASES = [
    *((trainer, {"sharding": STRIPES}) for trainer in ("tx", "dense")),
    ("from_optax", {"sharding": sharding.RowWise("x", contiguous=True)}),
    ("rowwise", {"sharding": sharding.ColumnWise("x")}),
    ("rule", {"sharding": sharding.Grid("x", "y")}),
    ("rowwise", {"sharding": sharding.TableWise("x", 1)}),
    ("rule", {"memory": "pinned_host", "sharding": STRIPES}),
    ("rule", {"memory": "pinned_host", "cache_rows": 4, "implementation": "pallas"}),
    ("rule", {"memory": CACHE, "sharding": STRIPES}),
]
CASES += [pytest.param(*case, marks=pytest.mark.large) for case in MORE_CASES]


def expected_step(squares):
    """The rows and the state after a step with a gradient of 1 for each of IDS."""
    counts = np.bincount(IDS, minlength=SIZE)[:, None]
    new = squares.reshape(SIZE, -1) + counts**2
    return ROWS - 0.5 * counts / np.sqrt(new), new.reshape(squares.shape)


@pytest.mark.parametrize(("trainer", "where"), CASES, ids=str)
def test_a_step_goes_on_from_what_was_written(trainer, where):
    sparse, slot, first = TRAINERS[trainer]
    squares = SQUARES[:, 0] if trainer == "rowwise" else SQUARES
    is_offloaded = where.get("memory") in (CACHE, "dram")
    with jax.set_mesh(make_mesh(2, 2)) if "sharding" in where else contextlib.nullcontext():
        placement = Placement(**where)
        beside = None if is_offloaded else placement
        tables = {
            "other": Table(3, WIDTH, placement=beside),
            "item": Table(SIZE, WIDTH, embedding_init=ROWS, placement=placement),
        }
        model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        optimizer, item = jembed.Optimizer(model, ADAGRAD, sparse=sparse), model.tables["item"]
        assert_close(optimizer.read_state(item, [4])[slot], np.full_like(squares[:1], first))
        twice = np.r_[ORDER[:2], ORDER]
        values = np.concatenate([0 * squares[:2], squares[ORDER]])
        optimizer.write_state(item, twice, {slot: values})

        @nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer, batch):
            optimizer.update(model, jembed.grad(lambda model: model(batch)["item"].sum())(model))

        batches = [{"item": Keys(IDS) if is_offloaded else IDS}]
        for batch in jembed.prefetch(batches, model, optimizer):
            step(model, optimizer, batch)
        rows, squares = expected_step(squares)
        assert_close(item.read(np.arange(SIZE)), rows)
        assert_close(optimizer.read_state("item", ORDER[None])[slot], squares[ORDER][None])
        assert (optimizer.read_state("other", range(3))[slot] == np.float32(first)).all()
        assert optimizer.read_state(item, [])[slot].shape == squares[:0].shape
        if is_offloaded or (where.get("sharding") == STRIPES and sparse is not None):
            with pytest.raises(TypeError, match="read_state and write_state"):
                optimizer.table_states["item" if is_offloaded else "other"].slots  # noqa: B018


@pytest.mark.large
@pytest.mark.parametrize("scheme", [None, STRIPES])
def test_each_layer_has_state_of_its_own(scheme):
    placement, squares = sharded(scheme), np.stack([SQUARES[:, 0], SQUARES[:, 1]])
    make = lambda _: jembed.Embed(
        SIZE, WIDTH, embedding_init=ROWS, placement=placement, rngs=nnx.Rngs(0)
    )

    @nnx.jit
    def step(layers, optimizer):
        loss = lambda layers: nnx.vmap(lambda layer: layer(IDS))(layers).sum()
        optimizer.update(layers, jembed.grad(loss)(layers))

    with jax.set_mesh(make_mesh(2)):
        layers = nnx.vmap(make)(jnp.arange(2))
        optimizer = jembed.Optimizer(layers, ADAGRAD, sparse=TRAINERS["rowwise"][0])
        optimizer.write_state(layers, ORDER, {"accumulator": squares[:, ORDER]})
        step(layers, optimizer)
        rows, squares = map(np.stack, zip(*map(expected_step, squares), strict=True))
        assert_close(layers.embedding[...], rows)
        assert_close(optimizer.read_state(layers, IDS)["accumulator"], squares[:, IDS])


def test_a_virtual_tables_state_is_stored_with_its_keys(offload):
    def build():
        placement = Placement(memory=offload("ssd", cache_rows=4))
        embed = jembed.Embed(None, WIDTH, placement=placement, rngs=nnx.Rngs(0))
        rule = optim.rowwise_adagrad(0.5, initial_accumulator_value=7)
        return embed, jembed.Optimizer(embed, ADAGRAD, sparse=rule)

    (embed, optimizer), keys = build(), (np.arange(SIZE) - 3) << 40
    embed.write(keys, ROWS)
    with pytest.raises(ValueError, match="the key 5 has no row"):
        optimizer.write_state(embed, [0, 5], {"accumulator": [1, 1]})
    optimizer.write_state(embed, keys[1:], {"accumulator": SQUARES[1:, 0]})
    embed.close()
    embed, optimizer = build()
    with embed:
        found = optimizer.read_state(embed, [5, *keys])["accumulator"]
        assert_equal(found, np.r_[7, 7, SQUARES[1:, 0]])
        assert_equal(embed.read(keys), ROWS)
        assert embed.num_keys == SIZE


@pytest.mark.large
@pytest.mark.parametrize("trainer", ["rule", "tx", "dense"])
def test_linen_on_a_mesh(trainer):
    sparse, slot, _ = TRAINERS[trainer]
    embed = jembed.linen.Embed(SIZE, WIDTH, embedding_init=ROWS, placement=sharded(STRIPES))
    loss = lambda params: embed.apply({"params": params["item"]}, IDS).sum()
    with jax.set_mesh(make_mesh(4)):
        params = {"item": embed.init(jax.random.key(0), IDS)["params"]}
        first = jembed.linen.TrainState.create(
            apply_fn=None, params=params, tx=ADAGRAD, sparse=sparse
        )
        state = first.write_state("item", ORDER, {slot: SQUARES[ORDER]})
        state = jax.jit(lambda s: s.apply_gradients(grads=jembed.grad(loss)(s.params)))(state)
        rows, squares = expected_step(SQUARES)
        assert_close(state.params["item"]["embedding"][...], rows)
        assert_close(state.read_state("item", ORDER)[slot], squares[ORDER])
    assert first.read_state("item", ORDER)[slot].max() < 1


def test_state_that_other_libraries_saved_in_the_open_still_loads(tmp_path):
    rule, where = optim.adam(0.1), Placement(make_mesh(2), sharding=STRIPES)
    table = jembed.Embed(SIZE, WIDTH, placement=where, rngs=nnx.Rngs(0)).embedding.get_value()
    blank = rule.init(table)
    with pytest.raises(TypeError, match="not stored in the order of its ids"):
        blank.slots  # noqa: B018
    old = jax.tree.map(lambda array: array + 1, opened(blank))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", {"state": old})
        checkpointer.wait_until_finished()
        loaded = checkpointer.restore(tmp_path / "old", {"state": blank})["state"]
    for state in (loaded, serialization.from_bytes(blank, serialization.to_bytes(old))):
        assert type(state) is type(blank)
        assert all((leaf == 1).all() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("sparse", [optim.adam(0.1), optim.from_optax(optax.adam(0.1)), "tx"])
def test_set_step_moves_every_bias_correction(sparse):
    model = nnx.Dict(item=jembed.Embed(3, 2, embedding_init=np.zeros((3, 2)), rngs=nnx.Rngs(0)))
    model.bias = nnx.Param(jnp.zeros(()))
    optimizer = jembed.Optimizer(model, optax.adam(0.1), sparse=sparse)
    optimizer.set_step(99)
    loss = lambda model: model.item([1]).sum() + model.bias[...]
    nnx.jit(lambda model, own: own.update(model, jembed.grad(loss)(model)))(model, optimizer)
    change = -0.1 * (0.1 / (1 - 0.9**100)) / np.sqrt(0.001 / (1 - 0.999**100))
    assert_close(np.r_[model.item.read(1), model.bias[...]], [change] * 3)
    assert optimizer.step[...] == 100
    with pytest.raises(ValueError, match="step is -1"):
        optimizer.set_step(-1)


def test_tables_that_are_alike_are_told_apart_or_refused():
    model = nnx.Dict({name: jembed.Embed(3, 2, rngs=nnx.Rngs(0)) for name in ("user", "item")})
    model.shop = jembed.Embed(5, 2, rngs=nnx.Rngs(0))
    optimizer = jembed.Optimizer(model, ADAGRAD, sparse=TRAINERS["rowwise"][0])
    optimizer.write_state(model.user, [1], {"accumulator": [2]})
    read = lambda table, ids=1: optimizer.read_state(table, ids)["accumulator"]
    assert [read(model.user), read("user"), read(model.item)] == [2, 2, 0]
    copy = nnx.clone(model)
    assert read(copy.shop) == 0
    for error, message, call in [
        (ValueError, "could be any of.*'item', 'user'", lambda: read(copy.user)),
        (ValueError, "is none of", lambda: read(jembed.Embed(4, 2, rngs=nnx.Rngs(0)))),
        (ValueError, "'film' is none of the tables", lambda: read("film")),
        (TypeError, "module of one table", lambda: read(model)),
        (IndexError, "3 rows, so the id -1", lambda: read("user", [0, -1])),
        (ValueError, r"the slots \['accum", lambda: optimizer.write_state("user", 1, {"sum": 1})),
        (ValueError, r"need \(\)", lambda: optimizer.write_state("user", 1, {"accumulator": [1]})),
        (TypeError, "outside jit", lambda: jax.jit(lambda o: o.read_state("user", 1))(optimizer)),
    ]:
        with pytest.raises(error, match=message):
            call()
