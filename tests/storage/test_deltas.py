import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from saved_models import bits, one_table

import jembed
from jembed import CheckpointError
from jembed._blocks import _table_rows

from support import normal


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(_table_rows, "BLOCK_BYTES", 1024)


def build():
    half = one_table(normal(5, 3, dtype=jnp.bfloat16))
    return nnx.Dict(items=one_table(normal(300, 4)), half=half, bias=nnx.Param(jnp.zeros(2)))


def change(model, ids):
    model.items.write(ids, -model.items.read(ids))
    model.bias[...] += 1


def test_a_chain_of_deltas_holds_just_the_changed_rows(tmp_path):
    model, served, chain = build(), build(), [tmp_path / "whole"]
    jembed.save(chain[0], model)
    for number, ids in enumerate([[0, 7, 299], [7, 8], [], np.arange(300)]):
        change(model, np.array(ids, int))
        path = tmp_path / str(number)
        delta = jembed.save_delta(path, model, since=chain, extra=number, background=True)
        assert delta.tables == {"items": len(ids), "half": 0}
        assert jembed.apply_delta(path, served) == number
        assert bits(served) == bits(model)
        chain.append(path)


def test_the_smallest_change_counts(tmp_path):
    model = build()
    model.half.write([0], jnp.zeros((1, 3)))
    jembed.save(tmp_path / "whole", model)
    model.half.write([0], jnp.array([[0, 0, -0.0]]))
    model.items.write([5], np.nextafter(normal(300, 4)[5:6], np.float32([0, 9, 9, 9])))
    model.items.write([6], normal(300, 4)[6:7, ::-1])
    delta = jembed.save_delta(tmp_path / "delta", model, since=tmp_path / "whole")
    assert delta.tables == {"items": 2, "half": 1}


def test_mistakes_change_nothing(tmp_path):
    model, served = build(), build()
    whole, first, second = (tmp_path / name for name in "abc")
    jembed.save(whole, model)
    change(model, [3])
    jembed.save_delta(first, model, since=whole)
    change(model, [4])
    jembed.save_delta(second, model, since=[whole, first])
    with pytest.raises(CheckpointError, match=r"row 3 of table 'items'.*in order"):
        jembed.apply_delta(second, served)
    with pytest.raises(CheckpointError, match=r"is a delta\. Read it with jembed\.apply_delta"):
        jembed.restore(first, served)
    with pytest.raises(CheckpointError, match=r"Read it with jembed\.restore"):
        jembed.apply_delta(whole, served)
    for since, message in [(first, "as a list"), ([whole, second], "not a delta that follows")]:
        with pytest.raises(CheckpointError, match=message):
            jembed.save_delta(tmp_path / "new", model, since=since)
    with pytest.raises(CheckpointError, match="Save a whole checkpoint"):
        jembed.save_delta(tmp_path / "new", model.items, since=whole)
    with pytest.raises(ValueError, match="a folder of its own"):
        jembed.save_delta(whole, model, since=whole)
    with pytest.raises(CheckpointError, match="would replace"):
        jembed.save(first, model)
    max(first.rglob("*.safetensors")).write_bytes(b"")
    with pytest.raises(CheckpointError, match="cut short"):
        jembed.apply_delta(first, served)
    assert bits(served) == bits(build())
