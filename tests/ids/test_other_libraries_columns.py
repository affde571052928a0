"""A missing value is left out or refused, however its column stores it."""

import io
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import xxhash

import jembed
from jembed import Bags, Keys

from meshes import make_mesh
from support import W

pytestmark = pytest.mark.host_only


def through_parquet(table):
    pq.write_table(table, file := io.BytesIO())
    return pq.ParquetFile(file).read()["column"]


def in_chunks(values):
    return pa.chunked_array(
        [pa.array(part).dictionary_encode() for part in (values[:2], values[2:])]
    )


def null_as_a_category(values):
    return pa.array(values).dictionary_encode(null_encoding="encode")


def masked(values):
    return np.ma.array([values[0] if x is None else x for x in values], mask=pd.isna(values))


ARROW = {
    "plain": pa.array,
    "chunks of categories": in_chunks,
    "null as a category": null_as_a_category,
    "runs": lambda values: pc.run_end_encode(pa.array(values)),
    "parquet": lambda values: through_parquet(pa.table({"column": pd.Categorical(values)})),
    "pandas on arrow": lambda values: pd.Series(pd.arrays.ArrowExtensionArray(in_chunks(values))),
    "pandas on encoded nulls": lambda values: pd.Series(
        pd.arrays.ArrowExtensionArray(null_as_a_category(values))
    ),
}
COLUMNS = {
    **ARROW,
    "categorical": pd.Categorical,
    "nullable": lambda values: pd.Series(pd.array(values)),
    "masked": masked,
}
each_column = pytest.mark.parametrize("make", COLUMNS.values(), ids=COLUMNS)
USES = [
    lambda ids: jembed.embedding(W, ids).tolist(),
    lambda ids: jembed.embedding(W, [ids, ids]).tolist(),
    lambda ids: jembed.hash_ids(ids, 1000).tolist(),
    lambda ids: jembed.unique(ids).tolist(),
    lambda ids: Bags([0, 1, 2], [0, 3], weights=ids),
    lambda ids: Bags.from_lengths(ids, [3]),
    lambda ids: Bags.from_lengths(range(9), ids),
    lambda ids: Bags.from_lists([ids, ids]),
    lambda ids: Keys.from_lists([ids, ids]),
    Keys,
]


@each_column
def test_a_missing_id_is_refused(make):
    for use in USES:
        assert use(make([1, 3, 2])) == use([1, 3, 2])
        with pytest.raises((TypeError, ValueError), match=r"missing|masked"):
            use(make([1, None, 2]))


@each_column
def test_a_missing_string_is_not_hashed(make):
    whole, gap = ["north", "east", "south"], ["north", None, "south"]
    assert jembed.hash_ids(make(whole), 1000).tolist() == jembed.hash_ids(whole, 1000).tolist()
    with pytest.raises(TypeError, match="missing"):
        jembed.hash_ids(make(gap), 1000)
    assert Keys.from_strings(make(gap)) == Keys.from_strings([["north"], [], ["south"]])


@pytest.mark.parametrize("make", ARROW.values(), ids=ARROW)
def test_from_arrow_leaves_a_missing_id_out(make):
    assert Bags.from_arrow(make([1, None, 2])) == Bags.from_lists([[1], [], [2]])


def test_a_null_category_in_a_list_is_left_out():
    strings, ids = (
        pa.ListArray.from_arrays([0, 2, 3], null_as_a_category(values))
        for values in (["a", None, "b"], [1, None, 2])
    )
    assert Keys.from_strings(strings) == Keys.from_strings([["a"], ["b"]])
    assert Keys.from_arrow(ids) == Keys.from_lists([[1], [2]])


def test_a_table_of_columns_is_checked_too():
    table = pa.table({"a": [0, 1, 2], "b": in_chunks([1, None, 2])})
    for ids in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        with pytest.raises(TypeError, match="missing"):
            jembed.embedding_bag(W, ids)


def test_a_batch_is_checked_before_it_is_sharded():
    with pytest.raises(TypeError, match="missing"):
        jembed.sharding.shard_batch({"ids": in_chunks([1, None, 2])}, make_mesh(1))


def test_a_uuid_is_its_bytes():
    ids = [uuid.UUID(int=7 << 64), None, uuid.UUID(int=9)]
    raw = [each and each.bytes for each in ids]
    column = through_parquet(pa.table({"column": pa.array(raw, pa.uuid())}))
    assert column.type == pa.uuid()
    expected = Keys.from_lists([[xxhash.xxh64_intdigest(each)] if each else [] for each in raw])
    for strings in (ids, column, column.to_pandas()):
        assert Keys.from_strings(strings) == expected
    rows = jembed.hash_ids(raw[::2], 1000).tolist()
    for keys in (ids[::2], column.drop_null()):
        assert jembed.hash_ids(keys, 1000).tolist() == rows


def test_lists_of_lists_are_named():
    with pytest.raises(TypeError, match=r"lists of lists.*list_flatten"):
        Bags.from_arrow(pa.array([[[1, 2], [3]]]))


@pytest.mark.parametrize("keys", [("a", "é", "b"), (2**62 + 1, -1, 7)])
def test_a_column_of_lists_is_hashed_to_bags(keys):
    a, b, c = keys
    lists, ids = [[a, None, b], None, [], [c]], jembed.hash_ids(keys, 10**9)
    column = pa.array([[a], *lists])[1:]
    for each in (
        lists,
        column,
        pa.chunked_array([column[:1], column[1:]]),
        pd.Series(lists),
        pd.Series(column, dtype=pd.ArrowDtype(column.type)),
    ):
        assert jembed.hash_ids(each, 10**9) == Bags.from_lengths(ids, [2, 0, 0, 1])
    even = [[a], [b]]
    assert jembed.hash_ids(even, 10**9).shape == (2, 1)
    assert jembed.hash_ids(pd.Series(even), 10**9) == Bags.from_lengths(ids[:2], [1, 1])
    assert jembed.hash_ids(even, 10**9, capacity=5).capacity == 5
    assert jembed.hash_ids(column[1:3], 10**9).lengths.tolist() == [0, 0]
    assert jembed.hash_ids(pd.Series(lists)[:0], 10**9, capacity=5).num_bags == 0
    with pytest.raises(ValueError, match="not in lists"):
        jembed.hash_ids(keys, 10**9, capacity=5)
