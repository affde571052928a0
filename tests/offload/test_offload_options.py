"""What an `Offload` accepts, and what it shows."""

import dataclasses
import enum
import pickle
import pprint
import traceback

import pytest
import redis_servers
import treescope
from flax import nnx

import jembed
from jembed import BackendType, Offload


def shown(value):
    texts = (repr, str, pprint.pformat, treescope.render_to_text)
    return "".join(text(value) for text in texts) + treescope.render_to_html(
        value, compressed=False
    )


@pytest.mark.parametrize("form", ["redis://:a%40sesame@{}", "redis://{}?password=a@sesame"])
def test_a_password_is_shown_nowhere(tmp_path, form):
    with redis_servers.Server(tmp_path, "--requirepass", "a@sesame") as server:
        address = f"127.0.0.1:{server.port}"
        options = Offload("ps", url=form.format(address), cache_rows=4)
        table = jembed.Table(9, 2, placement=jembed.Placement(memory=options))

        def model():
            return jembed.EmbeddingCollection({"a": table}, rngs=nnx.Rngs(0))

        first = model()
        assert options.url == form.format(address)
        copies = [dataclasses.asdict(options), pickle.loads(pickle.dumps(options))]
        for value in (options, table.placement, table, *copies):
            assert address in shown(value)
            assert "sesame" not in shown(value)
        assert "sesame" not in shown([first, nnx.split(first)])
        with pytest.raises(jembed.StoreError, match="already has a writer") as second:
            model()
    with pytest.raises(jembed.StoreError, match="could not be read") as gone:
        first.tables["a"].read([1])
    for caught in (second, gone):
        report = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
        del report.stack[0]  # It is this test's.
        assert "sesame" not in "".join(report.format())


@pytest.mark.parametrize("password", ["sesame/x", "12/sesame", "12#sesame", "12?sesame", "[sesame"])
def test_a_password_that_would_pass_for_the_address_is_refused(password):
    with pytest.raises(ValueError, match="encode them") as caught:
        Offload("ps", url=f"redis://user:{password}@127.0.0.1")
    assert "sesame" not in "".join(traceback.format_exception(caught.value))


def test_a_sockets_path_may_have_any_characters():
    options = Offload("ps", url="unix://:sesame@/run/redis@1.sock?db=2")
    assert repr(options) == "Offload('ps', url='unix:///run/redis@1.sock')"


def test_the_backends_of_fbgemm_are_taken_by_name():
    theirs = enum.IntEnum("BackendType", {"SSD": 0, "DRAM": 1, "PS": 2})
    assert [BackendType(each).name for each in theirs] == ["SSD", "DRAM", "PS"]
    assert Offload(theirs.DRAM).backend is BackendType.DRAM
    assert Offload(theirs.PS, url="redis://127.0.0.1").backend is BackendType(1) is BackendType.PS
    assert pickle.loads(pickle.dumps(BackendType.DRAM)) is BackendType(2)
