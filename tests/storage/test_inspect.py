"""`python -m jembed inspect`, and progress on a terminal."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from offload_support import cluster, offload, server  # noqa: F401
from saved_models import one_table

import jembed
from jembed.__main__ import main
from jembed.storage import _progress

from support import normal, script_environment

pytestmark = pytest.mark.host_only
FORMATS, STORES = Path(__file__).parent / "formats", Path(__file__).parents[1] / "offload"


@pytest.fixture
def inspect(capsys):
    def run(path, *options, status=0):
        assert main(["inspect", str(path), "--json", *options]) == status
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_command_prints_a_delta():
    command = [sys.executable, "-m", "jembed", "inspect", FORMATS / "delta_2", "--verify"]
    text = subprocess.check_output(command, env=script_environment(), encoding="utf-8")
    assert text.startswith(f"{FORMATS / 'delta_2'}\n  kind: delta\n  format: 2\n")
    assert (
        "    virtual:\n      shape: virtual × 2 float32\n      rows: 0\n      removed: 1\n" in text
    )
    assert text.endswith("  arrays:\n    model.bias: float32[2]\n  verified: yes\n")


def test_every_stored_format_is_read_and_left_as_it_is(inspect, tmp_path):
    for number, folder in enumerate([FORMATS, *sorted(STORES.glob("format_*/ssd"))]):
        shutil.copytree(folder, tmp_path / str(number))
    before, found = files_in(tmp_path), inspect(tmp_path, "--verify")
    assert files_in(tmp_path) == before
    versions = {(kind, number) for kind in ("checkpoint", "delta", "store") for number in (1, 2)}
    versions |= {("checkpoint", 3), ("store", 3)}
    assert {(facts["kind"], facts["format"]) for facts in found} >= versions
    assert all(facts["verified"] for facts in found)
    assert (found[0]["extra"], found[0]["tables"]["plain"]["rows"]) == ({"epoch": 2}, 3)
    assert all(facts["keys"] >= facts["rows"] > 0 for facts in found if facts["kind"] == "store")


@pytest.mark.parametrize(
    "folder", [FORMATS / "delta_2", STORES / "format_3/ssd/table"], ids=["delta", "store"]
)
def test_a_changed_byte_in_any_file_is_found(inspect, tmp_path, folder):
    shutil.copytree(folder, tmp_path / "a")
    shutil.copytree(folder, tmp_path / "b")
    for path, data in files_in(tmp_path / "a").items():
        if data:
            path.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])
            damaged, sound = inspect(tmp_path, "--verify", status=1)
            assert "damaged" in damaged["error"] and sound["verified"], path
            path.write_bytes(data)


@pytest.mark.parametrize("backend", ["ssd", "ps", "cluster"])
def test_a_store_is_read_beside_its_writer(inspect, offload, backend):
    memory = offload(backend, cache_rows=4)
    placement = jembed.Placement(memory=memory)
    embed = jembed.Embed(None, 2, placement=placement, name="user", rngs=nnx.Rngs(0))
    embed.write(np.arange(300), normal(300, 2))
    embed.flush()
    (facts,) = inspect(memory.url or memory.path, "--verify")
    assert facts["path"].endswith("table-user")
    found = [facts[name] for name in ("shape", "keys", "flush", "closed")]
    assert found == ["virtual × 2 float32", 300, 1, False]
    embed.write([-1], normal(1, 2))
    embed.close()
    (facts,) = inspect(memory.url or memory.path)
    assert (facts["keys"], facts["closed"]) == (301, True)


def test_a_path_with_nothing_to_show_is_an_error(tmp_path, capsys):
    for path, message in [
        (tmp_path, "holds no checkpoint"),
        (tmp_path / "absent", "is not a folder"),
        (FORMATS / "tables.safetensors", "is not a folder"),
    ]:
        assert main(["inspect", str(path)]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="opens a pseudo-terminal")
def test_only_a_terminal_shows_progress(tmp_path, monkeypatch, capsys):
    import termios

    monkeypatch.setattr(_progress, "QUIET_SECONDS", 0)
    model, (screen, terminal) = one_table(normal(7, 2)), os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(terminal, "w") as file, contextlib.redirect_stderr(file):
        jembed.save(tmp_path / "latest", model)
        jembed.restore(tmp_path / "latest", model)
        print("done", file=file, flush=True)
        shown = b""
        while b"done" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert all(
        f"{verb} latest:   0%" in shown.decode() for verb in ("Saving", "Checking", "Restoring")
    )
    jembed.restore(tmp_path / "latest", model)
    assert capsys.readouterr().err == ""
