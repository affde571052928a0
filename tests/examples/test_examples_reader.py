import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pytest
from examples_under_test import DataError, cells, datasets, reader

COLUMNS = {
    "user": cells.identifier,
    "title": cells.text,
    "rating": cells.rating,
    "timestamp": cells.timestamp,
}
HEADER = "userId,title,rating,timestamp\n"
BODY = '007,"Café, Le",2.5,10\n9007199254740993,NA,4,1700000000000000001\n12e45678,,0.5,-3\n'
CSV = HEADER + BODY
ROWS = [
    ["007", "Café, Le", 2.5, 10],
    ["9007199254740993", "NA", 4.0, 1700000000000000001],
    ["12e45678", "", 0.5, -3],
]


def joined(separator, order=range(4), point="."):
    rows = [["user id", "Title", "RATING", "time"]]
    rows += [[u, t, str(r).replace(".", point), str(s)] for u, t, r, s in ROWS]
    return "".join(separator.join(row[i] for i in order) + "\n" for row in rows)


def without_header(text):
    return text.partition("\n")[2]


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, CSV)
    return content.getvalue()


@pytest.fixture
def write(tmp_path):
    def write(content, name="data"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def write_parquet(tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def write(**columns):
        parquet.write_table(pa.table(columns), tmp_path / "data")
        return tmp_path / "data"

    return write


def rows_of(table):
    return [list(row) for row in table.itertuples(index=False)]


SAME_TABLE = {
    "plain": CSV,
    "no header": BODY,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no last newline": CSV.rstrip(),
    "bom": BODY.encode("utf-8-sig"),
    **{name: CSV.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    "data.gz": gzip.compress(CSV.encode("utf-16")),
    "data.bz2": bz2.compress(CSV.encode()),
    "data.xz": lzma.compress(CSV.encode()),
    "data.zip": zipped("data.csv"),
    "typed header": "user_id:token,title:token_seq,rating:float,timestamp:float\n" + BODY,
    "tabs": joined("\t"),
    "bars": joined(" | "),
    "double colons": without_header(joined("::")),
    "decimal commas": joined(";", point=","),
    "decimal commas and no header": without_header(joined(";", point=",")),
    "reordered": joined("\t", order=(3, 2, 0, 1)),
    "header in a comment": "# " + joined("\t", order=(3, 2, 0, 1)),
    "empty rows": "\n" + CSV.replace("\n", "\n,,,\n \n"),
    "title rows": "My ratings\nsaved, in haste\n\n" + CSV,
    "comments": "sep=,\n# by user and rating\n" + BODY,
    "trailing separators": BODY.replace("\n", ",\n"),
    "index column": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CSV.splitlines())),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_form_gives_the_same_values(write, form):
    assert rows_of(reader.read_table(write(SAME_TABLE[form], form), COLUMNS)) == ROWS


def test_a_guessed_encoding_is_announced(write, capsys):
    reader.read_table(write(CSV.encode("cp1252")), COLUMNS)
    assert "read as Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows of data"),
        (",,,\n,,,\n", "no rows of data"),
        (CSV + "\n1,a,3\n", "row 6: .* width of 3, but the header has 4"),
        (BODY + "1,a,3,5,10\n", "row 4: .* width of 5"),
        (CSV + '1,"a,3,10\n', "row 5: .* Close each quoted cell"),
        ("user,title,rating\n1,a,3\n", "0 columns for 'timestamp'"),
        ("user,uid,title,rating,time\n1,2,a,3,4\n", "2 columns for 'user'"),
        (CSV + ",a,3,10\n", "column 'user', row 5: found ''"),
        (CSV + "9.0072E+15,a,3,10\n", "rounded as a number"),
        (CSV + "9007199254740992.0,a,3,10\n", "rounded as a number"),
        (CSV + "1,a,,10\n", "column 'rating', row 5"),
        (CSV + "1,a,1260759144,3\n", "from 0 to 5"),
        (CSV + "1,a,3,1.26E+09\n", "time in full"),
        (HEADER + "1,a,3,01/02/2024\n", "like 2016-10-17"),
        pytest.param(gzip.compress(CSV.encode()), "end its name with .gz", id="gzip"),
        pytest.param(zipped("xl/workbook.xml"), "if it is a workbook", id="workbook"),
        (b"abc\0\0\0", "not text"),
    ],
)
def test_a_refusal_names_the_cause(write, content, message):
    with pytest.raises(DataError, match=message):
        reader.read_table(write(content), COLUMNS)


@pytest.mark.parametrize(
    ("name", "message"), [("cut.gz", "ended before"), ("two.zip", "Multiple files")]
)
def test_a_file_that_cannot_be_unpacked_is_refused(write, name, message):
    content = {"cut.gz": gzip.compress(CSV.encode())[:-9], "two.zip": zipped("a", "b")}[name]
    with pytest.raises(DataError, match=f"Cannot read .*{message}"):
        reader.read_table(write(content, name), COLUMNS)


def test_dates_become_seconds_and_ids_lose_a_point(write):
    path = write(HEADER + "7.0,a,3,1970-01-02\n7,b,3,1970-01-01T02:00:01+02:00\n")
    assert rows_of(reader.read_table(path, COLUMNS)) == [["7", "a", 3, 86400], ["7", "b", 3, 1]]


def test_parquet_keeps_large_integers_beside_nulls(write_parquet):
    path = write_parquet(
        time=np.array([5, 6], "datetime64[s]"), C1=[2**53 + 1, None], I1=[None, 2.0], x=[0, 0]
    )
    columns = {"C1": cells.category, "I1": cells.count, "timestamp": cells.timestamp}
    table = reader.read_table(path, columns).fillna(-1)
    assert rows_of(table) == [["9007199254740993", -1, 5], ["", 2, 6]]


@pytest.mark.parametrize("ids", [np.float64([1, 2**53]), np.float32([1, 2**24])])
def test_parquet_floats_that_have_lost_digits_are_refused(write_parquet, ids):
    with pytest.raises(DataError, match=r"row 2: .* lost digits"):
        reader.read_table(write_parquet(user=ids), {"user": cells.identifier})


def test_a_cut_parquet_file_is_refused(write, write_parquet):
    with pytest.raises(DataError, match="as Parquet"):
        reader.read_table(write(write_parquet(user=[1]).read_bytes()[:-5]), COLUMNS)


def criteo_line(count, separator="\t"):
    counts, categories = [count, "", *["3"] * 11], ["00123456", "1234e567", *[""] * 24]
    return separator.join(["1", *counts, *categories]) + "\n"


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("count", ["-20", "-20.0", "-2.000e+01"])
def test_criteo_keeps_hex_ids_and_empty_cells(write, separator, count):
    row = datasets.load_criteo(write(criteo_line(count, separator))).iloc[0]
    assert row[["label", "I1", "C1", "C2", "C26"]].tolist() == [1, -20, "00123456", "1234e567", ""]
    assert np.isnan(row["I2"])


@pytest.mark.parametrize("count", ["1,382", "1.000", "2.5", "inf", "many"])
def test_criteo_refuses_doubtful_counts(write, count):
    with pytest.raises(DataError, match=f"column 'I1', row 1: found '{count}'"):
        datasets.load_criteo(write(criteo_line(count)))


def histories_of(path):
    return [history.tolist() for history in datasets.load_histories(path)]


@pytest.mark.parametrize(
    "text",
    [
        "2 30 9\n1 10 30 9\n",
        "user,items\r\n\r\n1,10,30,9\r\n2,30,9,\r\n",
        "1\t10 30  9 \n2\t30 9",
        '1,"[10, 30, 9]"\n2,"[30, 9]"\n',
        "1;10\n2;30\n1;30\n1;9\n2;9\n",
    ],
)
def test_sequences_keep_their_order(write, text):
    assert histories_of(write(text)) == [[1, 2, 0], [2, 0]]


def test_sequences_in_parquet(write_parquet):
    path = write_parquet(items=[[10, 30, 9], [30, 9]], user_id=["a", "b"])
    assert histories_of(path) == [[1, 2, 0], [2, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\t5\t3\t881250949\n1\t6\t4\t881250950\n", "row 2: .* pass the folder"),
        ("1 2 1,024 3\n", "found '1,024'"),
        ("My data\n1 2 3\n", "row 1: found 'My'"),
        ("1 2 3\n2\n", "row 2: found ''"),
        ("\n", "no rows of data"),
    ],
)
def test_other_files_do_not_pass_for_sequences(write, text, message):
    with pytest.raises(DataError, match=message):
        datasets.load_histories(write(text))


RATINGS = "10,9,3.5,7\n2,10,4,5\n2,9,1,5\n2,100,5,4\n"
FILMS = 'movieId,title,genres\n100,C,Comedy\n9,"""A"", Thé",Action|Comedy\n10,B,Action\n7,D,War\n'


def ml_100k_film(film, title, action, comedy):
    return f"{film}|{title}|01-Jan-1995||url|0|{action}|0|0|0|{comedy}" + "|0" * 13 + "\n"


LAYOUTS = {
    "latest": {"ratings.csv": "userId,movieId,rating,timestamp\n" + RATINGS, "movies.csv": FILMS},
    "compressed": {"Ratings.csv.gz": gzip.compress(RATINGS.encode()), "movies.txt": FILMS},
    "1m": {
        "ratings.dat": RATINGS.replace(",", "::"),
        "movies.dat": '9::"A", Thé::Action|Comedy\n10::B::Action\n100::C::Comedy'.encode("latin-1"),
    },
    "recbole": {
        "ratings.inter": "user_id:token,item_id:token,rating:float,timestamp:float\n" + RATINGS,
        "movies.item": "item_id:token\tmovie_title:token_seq\tgenre:token_seq\n"
        '9\t"""A"", Thé"\tAction Comedy\n10\tB\tAction\n100\tC\tComedy',
    },
    "100k": {
        "u.data": RATINGS.replace(",", "\t"),
        "u.item": (
            ml_100k_film(9, '"""A"", Thé"', 1, 1)
            + ml_100k_film(10, "B", 1, 0)
            + ml_100k_film(100, "C", 0, 1)
        ).encode("latin-1"),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_movielens_layouts(write, tmp_path, layout):
    for name, content in LAYOUTS[layout].items():
        write(content, name)
    data = datasets.load_movielens(tmp_path)
    assert rows_of(data.ratings) == [[0, 2, 5, 4], [0, 0, 1, 5], [0, 1, 4, 5], [1, 0, 3.5, 7]]
    assert data.titles == ['"A", Thé', "B", "C"]
    assert data.genres.tolist() == [[0, 1], [0, -1], [1, -1]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"ratings.csv": RATINGS}, "has no movies.csv"),
        ({"ratings.csv": RATINGS, "u.data": RATINGS, "movies.csv": FILMS}, "Keep only the one"),
        ({"ratings.csv": RATINGS + "2,8,1,1", "movies.csv": FILMS}, "row 5: .* No film has"),
        ({"ratings.csv": RATINGS + "2,9,1,1", "movies.csv": FILMS}, "row 5: .* already"),
        ({"ratings.csv": RATINGS, "movies.csv": FILMS + "9,E,War"}, "row 6: .* listed twice"),
    ],
)
def test_movielens_folders_that_do_not_add_up(write, tmp_path, files, message):
    for name, content in files.items():
        write(content, name)
    with pytest.raises(DataError, match=message):
        datasets.load_movielens(tmp_path)
