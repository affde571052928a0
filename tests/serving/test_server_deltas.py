"""A `Server` takes deltas while it answers, wherever its rows are."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from flax import nnx
from served_models import FIRST_KEY, NUM_KEYS, NUM_ROWS, WIDTH, Shop, Twin, answer, request_of

import jembed
from jembed._serving import _served_rows, _server, _stacks

from support import assert_close, assert_equal, normal, on_cpu_only

NUM_DELTAS, NEW_KEYS = 8, 120
ALL_KEYS = NUM_KEYS + NUM_DELTAS * NEW_KEYS
REQUESTS = [request_of(32, seed, ALL_KEYS) for seed in range(3)]


@pytest.fixture(scope="module")
def life(tmp_path_factory):
    """A folder with an export and its deltas, and the model at each version."""
    folder, model, rng = tmp_path_factory.mktemp("life"), Shop(), np.random.default_rng(0)
    chain, twins = [jembed.save(folder / "0", model).path], [Twin(model)]
    jembed.export(folder / "export", answer, model, request_of(3))
    for number in range(1, NUM_DELTAS + 1):
        count = NUM_KEYS + number * NEW_KEYS
        keys = FIRST_KEY + np.append(
            np.arange(count - NEW_KEYS, count), rng.choice(NUM_KEYS, 9, False)
        )
        model.user.write(keys, normal(keys.size, WIDTH, seed=number))
        model.user.delete(FIRST_KEY + rng.choice(count, 30, replace=False))
        model.item.write(rng.choice(NUM_ROWS, 500, replace=False), normal(500, WIDTH, seed=number))
        model.bias[...] += 1
        chain.append(jembed.save_delta(folder / f"{number}", model, since=chain, extra=number).path)
        twins.append(Twin(model))
    return folder, twins


@pytest.fixture(params=[None, "mapped", "spilled", "pinned_host", "device"])
def memory(request, monkeypatch):
    if jax.default_backend() != "cpu" and request.param not in (None, "pinned_host"):
        pytest.skip("about CPUs")
    if request.param == "spilled":
        monkeypatch.setattr(_served_rows, "MOST_OWN_BYTES", 0)
        monkeypatch.setattr(_served_rows, "_FEWEST_ADDRESSES", 0)
    if request.param == "device":  # as on an accelerator
        monkeypatch.setattr(_stacks, "shares_host_memory", lambda _: False)
    return {"spilled": "mapped", "device": None}.get(request.param, request.param)


def test_each_answer_is_of_one_version_while_a_table_grows(life, memory):
    (folder, twins), is_over = life, threading.Event()
    server, before = jembed.Server(folder / "export", memory), files_of(folder / "export")
    server(REQUESTS[0])

    def ask(request):
        answers = []
        while not is_over.wait(0.002):
            answers.append((request, *server.versioned(request)))
        return answers

    with ThreadPoolExecutor(3) as threads:
        asking = [threads.submit(ask, request) for request in REQUESTS]
        try:
            for number in range(1, NUM_DELTAS + 1):
                assert server.apply_delta(folder / f"{number}") == server.version == number
                assert_close(server(REQUESTS[0]), twins[number](REQUESTS[0]))
        finally:
            is_over.set()
    answers = {(v, x.tobytes()): (r, v, x) for each in asking for r, v, x in each.result()}
    assert len({version for version, _ in answers}) > 1
    for request, version, found in answers.values():
        assert_close(found, twins[version](request))
    assert files_of(folder / "export") == before


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.host_only
def test_a_delta_that_does_not_follow_changes_nothing(life, tmp_path):
    folder, twins = life
    server = jembed.Server(folder / "export")
    for number in (1, 2, 2):
        server.apply_delta(folder / f"{number}")
    for name, model in {"twin": Shop(seed=1), "other": nnx.Dict(item=Shop().item)}.items():
        jembed.save_delta(
            tmp_path / name, model, since=jembed.save(tmp_path / f"_{name}", model).path
        )
    refused = {
        folder / "1": "is older than",
        folder / "4": "Apply the deltas in order",
        folder / "0": "is a checkpoint",
        folder / "export": "is an export",
        tmp_path / "twin": "Apply the deltas in order",
        tmp_path / "other": "does not fit this model",
    }
    for number, file in enumerate(files_of(folder / "3").keys() - {folder / "3/.lock"}):
        copy = shutil.copytree(folder / "3", tmp_path / f"{number}")
        *data, last = file.read_bytes()
        (copy / file.relative_to(folder / "3")).write_bytes(bytes([*data, last ^ 1]))
        refused[copy] = "is damaged"
    for path, cause in refused.items():
        with pytest.raises(jembed.CheckpointError, match=cause):
            server.apply_delta(path)
        assert server.version == 2
        assert_close(server(REQUESTS[0]), twins[2](REQUESTS[0]))
    server.apply_delta(folder / "3")
    assert_close(server(REQUESTS[0]), twins[3](REQUESTS[0]))


@on_cpu_only
@pytest.mark.host_only
def test_a_full_disk_leaves_a_mapped_server_as_it_was(life, monkeypatch, tmp_path):
    folder, twins = life
    monkeypatch.setattr(_served_rows, "MOST_OWN_BYTES", 0)
    server = jembed.Server(folder / "export", "mapped", scratch=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(_served_rows.Scratch, "new_file", lambda _: open("/dev/full", "r+b"))  # noqa: SIM115
        with pytest.raises(OSError, match="No space"):
            server.apply_delta(folder / "1")
    assert_close(server(REQUESTS[0]), twins[0](REQUESTS[0]))


@on_cpu_only
@pytest.mark.host_only
def test_a_delta_follows_a_mapped_file_that_is_not_checked_yet(life, monkeypatch, tmp_path):
    (folder, twins), copy = life, shutil.copytree(life[0] / "export", tmp_path / "copy")
    monkeypatch.setattr(_server, "MOST_CHECKED_AT_ONCE", 0)
    monkeypatch.setattr(_server, "_check_file", lambda *_: None)
    (server := jembed.Server(copy, "mapped")).apply_delta(folder / "1")
    assert_close(server(REQUESTS[0]), twins[1](REQUESTS[0]))
    (file := copy / "save-1/rows.bin").write_bytes(file.read_bytes()[:-4096] + b"?" * 4096)
    with pytest.raises(jembed.CheckpointError, match="wrong checksum"):  # in the index
        jembed.Server(copy, "mapped").apply_delta(folder / "1")


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["int4", "float8", "bfloat16"])
def test_a_rounded_export_takes_the_trainers_deltas(life, tmp_path, dtype):
    folder, _ = life
    served = jembed.for_serving(nnx.eval_shape(lambda: Shop(has_keys=False)), dtype=dtype)
    jembed.restore(folder / "0", served)
    jembed.apply_delta(folder / "1", served)
    jembed.export(tmp_path, answer, served, request_of(3), pad=False)
    server = jembed.Server(tmp_path, "mapped", device="cpu")
    for number in (1, 2, 3):
        server.apply_delta(folder / f"{number}")
        jembed.apply_delta(folder / f"{number}", served)
    with pytest.raises(jembed.CheckpointError, match="in order"):
        server.apply_delta(folder / "5")
    assert_equal(server(REQUESTS[0]), served(REQUESTS[0]))
