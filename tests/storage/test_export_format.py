"""An export of each version runs in every later release. Never write the ones in formats/ again."""

import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jembed
from jembed._core._deferred import OPERATIONS

from support import assert_close, assert_equal

FORMATS = Path(__file__).parent / "formats"
ROWS = np.arange(6, dtype=np.float32).reshape(3, 2)
KEYS = [-(2**62), 5]


def write_export(path):
    """How the newest was made: of the model in checkpoint_4, so that delta_4 follows it."""
    from test_formats import build

    def function(model, bags, keys, ids):
        tables = jembed.EmbeddingCollection(
            {"a": jembed.Table(3, 2, embedding_init=ROWS)}, rngs=nnx.Rngs(0)
        )
        queries = model.virtual(keys) + model.bias[...][None]
        return {
            "rows": (model.plain(bags), model.packed(ids), tables({"a": bags})["a"]),
            "best": model.virtual.top_k(queries, 1, exclude=keys.__class__(keys.halves[:, None])),
            "among": model.packed.top_k(queries, 1, include=bags)[1],
            "each": jembed.batch_index_select([jnp.asarray(ROWS)] * 2, [ids, ids]),
            "distinct": jembed.unique(jnp.array([2, 1, 0]) * ids[0], size=2),
        }

    model, _ = build()
    jembed.restore(FORMATS / "checkpoint_4", model)
    example = jembed.Bags.from_lists([[0], [1, 2]]), jembed.Keys(KEYS), [0, 1]
    jembed.export(path, function, model, *example)


def test_the_newest_export_has_every_operation():
    """A new one needs a new version of the format."""
    program = (FORMATS / "export_1/save-1/0.stablehlo").read_bytes()
    assert set(re.findall(rb'\["(\w+)", \{"', program)) == {name.encode() for name in OPERATIONS}


def test_an_export_and_its_delta():
    memory = "mapped" if jax.default_backend() == "cpu" else None
    server, request = jembed.Server(FORMATS / "export_1", memory), ([[2, 1], [0]], KEYS, [0, 2])
    found = server(*request)
    assert_equal(found["rows"][0], ROWS[[2, 1, 0]])
    assert_equal(found["rows"][1], 255 * ROWS[[0, 2]])
    assert_equal(found["rows"][2], [[6, 8], [0, 1]])
    assert_close(found["best"][0], [[9 * 4 + 11 * 5], [11 * 2 + 13 * 3]])
    assert found["best"][1].tolist() == [[KEYS[1]], [KEYS[0]]]
    assert found["among"].tolist() == [[2], [0]] and found["distinct"].tolist() == [0, 0]
    assert_equal(found["each"], [ROWS[[0, 2]]] * 2)
    with pytest.raises(ValueError, match="out of the range"):
        server(*request[:2], [1, 1])

    server.apply_delta(FORMATS / "delta_4")
    found = server(*request)
    assert_equal(found["rows"][0], [[4, 5], [-1, -1], [0, 1]])
    assert found["best"][1].tolist() == [[KEYS[1]], [-1]]


@pytest.mark.host_only
def test_a_later_version_is_refused(tmp_path):
    manifest = shutil.copytree(FORMATS / "export_1", tmp_path / "export") / "jembed.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(jembed.CheckpointError, match="Upgrade jembed"):
        jembed.Server(manifest.parent)
