"""A new kind of table is one class, and what that does not define is refused by name."""

import numpy as np
import pytest
from flax import nnx

import jembed
from jembed._tables._handle import TableHandle

from support import assert_equal, normal

ROWS = normal(6, 3)


@pytest.fixture
def mirrored(monkeypatch):
    """A kind of table in which the id -1 - i stands for the last row but i."""
    monkeypatch.setattr(TableHandle, "kinds", list(TableHandle.kinds))

    class MirroredHandle(TableHandle):
        description = "mirrored"

        @classmethod
        def holds(cls, variable, key_index):
            return variable.get_metadata("mirrored", False)

        @classmethod
        def make(cls, new):
            if new.name == "mirror":
                return jembed.TableParam(new.initial_value(), mirrored=True, **new.metadata)

        def resolve_ids(self, inputs):
            return inputs % len(ROWS)


def test_a_new_kind_serves_modules_and_collections(mirrored):
    module = jembed.Embed(6, 3, embedding_init=ROWS, name="mirror", rngs=nnx.Rngs(0))
    tables = {"mirror": jembed.Table(6, 3, embedding_init=ROWS), "plain": jembed.Table(6, 2)}
    collection, ids = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0)), np.array([-1, 2])
    assert_equal(module(ids), ROWS[ids])
    assert_equal(collection({"mirror": ids})["mirror"], ROWS[ids])
    assert collection.tables["plain"].read([0]).shape == (1, 2)

    for table in (module, collection.tables["mirror"]):
        with pytest.raises(TypeError, match="table 'mirror' is mirrored, so it cannot be read"):
            table.read([0])
    with pytest.raises(TypeError, match="table 'mirror' is mirrored, so it cannot attend"):
        module.attend(ROWS)
