"""A new kind of table is one class, which needs no change to the package."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed._blocks._resident_rows import ResidentRows
from jembed._kinds._kind import TableKind
from jembed._tables._new_tables import make_tables

from support import assert_close, assert_equal, normal

ROWS, IDS = normal(6, 3), np.array([[5, 0], [5, 2]])


class UpsideDown(TableKind, name="upside_down", is_memory=True):
    """Its array has the last row first."""

    description = "upside down"

    @classmethod
    def make(cls, new):
        return jembed.TableParam(new.initial_value(make_tables)[::-1], **new.metadata)

    def resolve_ids(self, inputs):
        return self.num_embeddings - 1 - inputs

    def rows_in(self, stored):
        def turned(column):
            last = stored.spec.num_rows - 1
            return dataclasses.replace(column, locate=lambda ids: column.locate(last - ids))

        columns = {name: turned(column) for name, column in stored.columns.items()}
        return ResidentRows(dataclasses.replace(stored, columns=columns))


def make(memory, in_collection, rows=ROWS):
    options = {"embedding_init": rows, "placement": jembed.Placement(memory=memory)}
    if in_collection:
        tables = {"t": jembed.Table(6, 3, mode=None, **options), "plain": jembed.Table(2, 3)}
        model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    else:
        model = jembed.Embed(6, 3, name="t", rngs=nnx.Rngs(0), **options)
    return model, jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.adagrad(0.5, eps=1e-7))


def look_up(model, ids):
    return model(ids) if isinstance(model, jembed.Embed) else model({"t": ids})["t"]


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer):
    optimizer.update(model, jembed.grad(lambda model: (look_up(model, IDS) ** 2).sum())(model))


def after_dense_steps(count):
    tx, rows = optax.adagrad(0.5, initial_accumulator_value=0, eps=0), ROWS
    state = tx.init(rows)
    for _ in range(count):
        changes, state = tx.update(jax.grad(lambda rows: (rows[IDS] ** 2).sum())(rows), state)
        rows = rows + changes
    return rows


@pytest.mark.parametrize("in_collection", [False, True])
def test_a_new_kind_is_looked_up_trained_saved_and_served(in_collection, tmp_path):
    model, optimizer = make("upside_down", in_collection)
    every_id = np.arange(6)
    assert_equal(jax.tree.leaves(model)[0], ROWS[::-1])
    assert_equal(look_up(model, IDS), ROWS[IDS])

    step(model, optimizer)
    jembed.save(tmp_path / "first", model, optimizer)
    served = jembed.for_serving(model)
    assert_close(look_up(served, every_id), after_dense_steps(1))

    # Files have the rows and their state in the order of the ids, so any kind goes on from them.
    for memory in ("device", "upside_down"):
        model, optimizer = make(memory, in_collection, 0 * ROWS)
        jembed.restore(tmp_path / "first", model, optimizer)
        step(model, optimizer)
        assert_close(look_up(model, every_id), after_dense_steps(2))

    jembed.save_delta(tmp_path / "delta", model, since=tmp_path / "first")
    jembed.apply_delta(tmp_path / "delta", served)
    assert_close(look_up(served, every_id), after_dense_steps(2))


def test_what_a_kind_does_not_define_is_refused_by_name():
    model, _ = make("upside_down", in_collection=False)
    with pytest.raises(TypeError, match="table 't' is upside down, so it cannot be read"):
        model.read([0])
    with pytest.raises(TypeError, match="table 't' is upside down, so it cannot attend"):
        model.attend(ROWS)
    with pytest.raises(TypeError, match="is upside down, so it cannot be trained by tx"):
        jembed.Optimizer(model, optax.sgd(1))
