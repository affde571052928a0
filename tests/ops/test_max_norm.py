"""Lookups with `max_norm`. The generated combinations try it in modules, and on meshes."""

import jax
import numpy as np
import pytest
from flax import nnx

import jembed

from support import assert_close, assert_equal, normal, random_bags

TABLE = normal(9, 4) * 0.7
TABLE[0] = 0


def test_only_long_rows_change_and_only_as_they_are_read():
    embed = jembed.Embed(9, 4, embedding_init=TABLE, max_norm=1.5, rngs=nnx.Rngs(0))
    rows, norms = np.asarray(embed(np.arange(9))), np.linalg.norm(TABLE, axis=1)
    assert 2 < (norms < 1.5).sum() < 7
    assert_equal(rows[norms < 1.5], TABLE[norms < 1.5])
    assert_close(rows * np.maximum(norms / 1.5, 1)[:, None], TABLE)
    assert_close(embed.attend(TABLE[1]), rows @ TABLE[1])
    assert_equal(embed.read(np.arange(9)), TABLE)


def test_a_row_of_zeros_has_a_finite_sparse_gradient():
    loss = lambda table: jembed.embedding(table, [0], max_norm=1).sum()
    assert_equal(jax.jit(jembed.grad(loss))(TABLE).to_dense()[0], np.ones(4))


def test_each_table_of_a_collection_has_its_own_limit():
    limits = {"a": 1, "b": None, "c": 0.5}
    tables = {n: jembed.Table(1, 1, embedding_init=[[3.0]], max_norm=m) for n, m in limits.items()}
    collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    look_up = jax.jit(lambda model: model(dict.fromkeys(limits, np.array([0])), concat=True))
    assert_close(look_up(collection), [[1, 3, 0.5]])


def test_the_values_are_pytorchs():
    torch = pytest.importorskip("torch")
    bags = random_bags(9, weighted=True, spare=0)
    ids, offsets, weights = (torch.tensor(np.array(each)) for each in jax.tree.leaves(bags))
    expected = torch.nn.functional.embedding_bag(
        ids, torch.tensor(TABLE), offsets, max_norm=1.5, mode="sum",
        per_sample_weights=weights.float(), include_last_offset=True,
    )  # fmt: skip
    assert_close(jembed.embedding_bag(TABLE, bags, max_norm=1.5), expected.numpy())


@pytest.mark.parametrize("max_norm", [0, -1.0, np.inf, np.nan, "1"])
def test_a_limit_that_is_not_positive_is_refused(max_norm):
    with pytest.raises(ValueError, match="must be a positive Python number"):
        jembed.Table(3, 2, max_norm=max_norm)
