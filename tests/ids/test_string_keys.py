"""`Keys.from_strings`, against the xxHash library."""

import hypothesis
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash
from flax import nnx
from hypothesis import strategies as st

import jembed
from jembed import Keys

pytestmark = pytest.mark.host_only
FLAT = ["film:17", None, "", "Amélie 🎬", "film:17", "x" * 77]
LISTS = [["a", None, "b"], [], None, ["a"]]


def key_of(string):
    return xxhash.xxh64_intdigest(string.encode() if isinstance(string, str) else string)


def bags_of(lists):
    return Keys.from_lists([[key_of(s) for s in bag or () if s is not None] for bag in lists])


def test_the_hash_is_xxh64_at_every_length():
    data = np.random.default_rng(0).bytes(200)
    strings = [data[start : start + size] for size in range(131) for start in (0, 3)]
    assert Keys.from_strings(strings) == bags_of([each] for each in strings)
    assert Keys.from_strings([""]).keys.view(np.uint64)[0] == 0xEF46DB3751D8E999


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(st.none() | st.lists(st.none() | st.text())), st.integers(0, 3))
def test_lists_and_slices_of_chunks_agree(lists, cut):
    whole = pa.array([["before"], *lists], pa.list_(pa.string()))
    column = pa.chunked_array([whole[1 : 1 + cut], whole[1 + cut :]])
    assert Keys.from_strings(lists) == Keys.from_strings(column) == bags_of(lists)


def sliced(kind):
    return lambda strings: pa.array(["before", *strings]).cast(kind)[1:]


@pytest.mark.parametrize(
    "make",
    [
        tuple,
        iter,
        lambda strings: np.array(strings, object),
        lambda strings: np.array(strings, np.dtypes.StringDType(na_object=None)),
        lambda strings: np.ma.masked_equal([s if s is not None else "?" for s in strings], "?"),
        lambda strings: [np.nan if s is None else s.encode() for s in strings],
        pd.Series,
        pd.Index,
        *(lambda s, d=d: pd.Series(s, dtype=d) for d in (object, "string[python]", "category")),
        *map(sliced, (pa.string(), pa.large_string(), pa.binary(), pa.string_view())),
        lambda strings: pa.array(["before", *strings]).dictionary_encode()[1:],
    ],
)
def test_every_kind_of_column_gives_the_same_keys(make):
    assert Keys.from_strings(make(FLAT)) == bags_of([each] for each in FLAT)


def test_other_forms_of_bags():
    arrow_backed = pd.Series(LISTS, dtype=pd.ArrowDtype(pa.list_(pa.string())))
    for column in (pd.Series(LISTS), arrow_backed, pa.array(LISTS).to_pandas()):
        assert Keys.from_strings(column) == bags_of(LISTS)
    matrix = [["a", "b"], ["c", "a"]]
    assert Keys.from_strings(np.array(matrix)) == bags_of(matrix)
    for empty in (pd.Series([np.nan] * 2), pa.nulls(2), pd.Series([None] * 2, dtype="Float64")):
        assert Keys.from_strings(empty) == bags_of([[], []])


def test_a_missing_string_takes_its_weight_along():
    keys = Keys.from_strings(LISTS, 4, weights=[1, 2, 3, 4], table="film")
    assert (keys.weights.tolist(), keys.keys.size, keys.table) == ([1, 3, 4, 0], 4, "film")


def test_a_table_takes_them_as_bags_or_as_an_array():
    placement = jembed.Placement(memory="dram")
    embed = jembed.Embed(None, 1, padding_id=-1, placement=placement, rngs=nnx.Rngs(0))
    embed.write(Keys.from_strings(["a", "b"]).keys, [[1.0], [2.0]])
    served = jembed.for_serving(embed)
    assert served(Keys.from_strings(["b", None, "a"], padding_id=-1)).tolist() == [[2], [0], [1]]
    rows = served(Keys.from_strings(LISTS, padding_id=-1))
    assert rows[..., 0].tolist() == [[1, 0, 2], [0, 0, 0], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("strings", "message"),
    [
        ("abc", "strings is a str"),
        (np.array("abc"), "must be one list or column"),
        (pd.DataFrame({"a": ["b"]}), "is a DataFrame"),
        (["a", 7], "one is 7"),
        (np.array([1.5]), "one is 1.5"),
        (pa.array([7]), "the column holds int64"),
        (pa.array([[["a"]]]), "the column holds list"),
        ([["a"], "b"], "both lists and 'b'"),
        (["b", ["a"]], r"one is \['a'\]"),
    ],
)
def test_what_is_not_a_string_is_refused(strings, message):
    with pytest.raises(TypeError, match=message):
        Keys.from_strings(strings)


def test_offsets_outside_the_data_are_never_followed():
    offsets = np.array([0, 1, 2], np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"ab")]
    column = pa.Array.from_buffers(pa.large_binary(), 2, buffers)
    offsets[1] = 1 << 40
    with pytest.raises(ValueError, match="damaged"):
        Keys.from_strings(column)
