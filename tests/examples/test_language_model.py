"""The language model's text, options and layers. Nothing here is timed."""

import gzip
import importlib
import json
import sys

import jax
import numpy as np
import pytest
from examples_under_test import DataError
from flax import nnx

from support import assert_close, f64, normal

example = importlib.import_module("language_model")
load_text = importlib.import_module("common.texts").load_text
TEXTS = [
    f"Le café numéro {number} est fermé,\n{'et très loin. ' * number}\n" for number in range(20)
]


def write(folder, contents, suffix=".txt"):
    folder.mkdir(parents=True)
    for number, content in enumerate(contents):
        (folder / f"{number}{suffix}").write_bytes(content)
    return folder


def loaded(path, validate=False):
    return [part.tobytes() for part in load_text(path, validate, least=20)]


def test_whole_files_are_held_out_and_their_copies_with_them(tmp_path):
    folder = write(tmp_path / "text", map(str.encode, TEXTS * 2))
    (train, test), (same, validation) = loaded(folder), loaded(folder, validate=True)
    parts = [part.decode().split("\0")[1:] for part in (train, validation, test)]
    assert train == same and [len(part) for part in parts] == [16, 2, 2]
    assert sorted(text for part in parts for text in part) == sorted(TEXTS)


def test_the_end_of_a_single_file_is_held_out(tmp_path):
    text = bytes(range(32, 127)) * 10
    (tmp_path / "book").write_bytes(text)
    assert loaded(tmp_path / "book")[0].replace(b"\0", b"") == text[:760]
    assert loaded(tmp_path / "book")[1] == b"\0" + text[855:]
    assert loaded(tmp_path / "book", validate=True)[1] == b"\0" + text[760:855]


@pytest.mark.parametrize(
    ("suffix", "encode"),
    [
        (".md", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        (".txt", lambda text: text.encode("utf-16")),
        (".txt", lambda text: text.encode("cp1252")),
        (".txt.gz", lambda text: gzip.compress(text.encode())),
    ],
    ids=["windows", "utf-16", "cp1252", "gzip"],
)
def test_the_way_in_which_text_is_stored_changes_nothing(tmp_path, capsys, suffix, encode):
    write(tmp_path / "other" / "deep", map(encode, reversed(TEXTS)), suffix)
    write(tmp_path / "other" / ".git", [b"ref: refs/heads/main"])
    write(
        tmp_path / "other" / "images", [b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4, b""], ".png"
    )
    plain = write(tmp_path / "plain", map(str.encode, TEXTS))
    assert loaded(tmp_path / "other") == loaded(plain)
    assert "0.png is not text, so it is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent", None, "No such file"),
        ("short", b"Hello", "has 5 bytes of text"),
        ("packed", gzip.compress(b"Hello" * 99, mtime=0), "not text.*compressed"),
        ("cut.gz", gzip.compress(b"Hello" * 99)[:-9], "Cannot read"),
    ],
    ids=["absent", "short", "packed", "cut"],
)
def test_text_that_cannot_be_used_is_refused(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        loaded(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--ngram-rows 9", "--ngram-rows needs --ngrams"),
        ("--ngrams --memory-rows 64", "--memory-rows needs --memory"),
        ("--ngrams --ngram-rows 3000000000", "must be from 1 to"),
        ("--memory --memory-rows 1000", "a square, such as 961"),
        ("--memory --memory-rows 49", "must be from 64"),
        ("--steps 0", "1 or more"),
    ],
)
def test_options_that_do_not_go_together_are_refused(monkeypatch, capsys, options, message):
    monkeypatch.setattr(sys, "argv", ["language_model.py", *options.split()])
    with pytest.raises(SystemExit):
        example.main()
    assert message in capsys.readouterr().err


@pytest.mark.large
@pytest.mark.standard_promotion
def test_the_memory_reads_the_best_of_all_its_rows():
    memory, x = example.Memory(144, nnx.Rngs(0)), normal(5, example.FEATURES)
    query, keys = f64(example.rms(memory.query(example.rms(x)))), f64(memory.keys[...])
    first, second = query[:, 0] @ keys[0].T, query[:, 1] @ keys[1].T
    scores = (first[:, :, None] + second[:, None, :]).reshape(5, 144)
    weights = np.exp(scores) * (scores >= np.sort(scores)[:, -example.CHOSEN, None])
    expected = weights / weights.sum(axis=1, keepdims=True) @ f64(memory.values.embedding[...])
    assert_close(jax.jit(example.Memory.__call__)(memory, x), expected)


@pytest.mark.large
@pytest.mark.standard_promotion
def test_the_model_learns_what_can_be_known_and_no_more(tmp_path, monkeypatch, capsys):
    """Every other byte is one of 16 at random, and the next repeats it in capitals."""
    letters = np.random.default_rng(0).integers(97, 113, 20_000)
    (tmp_path / "text").write_bytes(np.c_[letters, letters - 32].astype(np.uint8).tobytes())
    options = "--ngrams --ngram-rows 600 --per-layer --memory --memory-rows 64 --steps 60 --json"
    monkeypatch.setattr(sys, "argv", ["", "--data", str(tmp_path / "text"), *options.split()])
    monkeypatch.setattr(example, "BATCH", 2)
    example.main()
    assert 1.98 < json.loads(capsys.readouterr().out.splitlines()[-1])["bits_per_byte"] < 2.3


@pytest.mark.large
@pytest.mark.standard_promotion
def test_the_benchmarks_two_models_agree(monkeypatch):
    """`measure` raises if their losses differ."""
    monkeypatch.setattr(example, "BATCH", 1)
    result = importlib.import_module("benchmarks.language_model").measure(1e5, rounds=1, turn=1)
    assert list(result["milliseconds"]) == ["jembed", "nnx-optax"]
    assert 1e5 < result["table_bytes"] < 1.2e5
