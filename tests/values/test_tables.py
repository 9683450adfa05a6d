import datetime as dt
import decimal
import warnings

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from values.stored_values import Box, round_trip, stored

from ensue.values import digest_of, load, pack, unpack

DAYS = pd.date_range("2024-10-26", periods=3, tz="Europe/Paris", name="day")
COLUMNS = {
    "int8": np.array([1, 2, 3], "int8"),
    "float": [0.5, np.nan, -0.0],
    "complex": [1j, 2, 3],
    "bool": [True, False, True],
    "str": ["a", None, "é"],
    "string": pd.array(["a", None, ""], "string[pyarrow]"),
    "python string": pd.array(["a", None, ""], "string[python]"),
    "python str": pd.array(["a", None, ""], pd.StringDtype("python", np.nan)),
    "object text": pd.Index(["a", "b", "c"], dtype=object),
    "object dates": pd.Index([dt.datetime(2020, 1, 1)] * 3, dtype=object),
    "mixed": pd.Index([1, "a", None], dtype=object),
    "tuples": pd.Index([(1, 2), (3, 4), (5, 6)], tupleize_cols=False),
    "decimals": [decimal.Decimal("1.10"), pd.NA, pd.NaT],
    "scalars": pd.Index([DAYS[2], pd.Timedelta(1, "ns"), pd.Period("2020Q1")], dtype=object),
    "Int16": pd.array([1, None, 3], "Int16"),
    "UInt64": pd.array([2**64 - 1, None, 3], "UInt64"),
    "Float32": pd.array([1.5, None, 3], "Float32"),
    "boolean": pd.array([True, None, False], "boolean"),
    "category": pd.Categorical(["b", None, "a"], ["z", "b", "a"], ordered=True),
    "bins": pd.cut([1, 5, 9], 2),
    "seconds": np.array(["2020-01-01", "NaT", "3000-01-01"], "M8[s]"),
    "daily": DAYS,
    "zoned seconds": DAYS.as_unit("s"),
    "ambiguous hour": pd.date_range("2024-10-27", periods=3, freq="30min", tz="UTC").tz_convert("Europe/Paris"),
    "offset": pd.to_datetime(["2020-01-01T00:00+05:30", None, "2020-01-02T00:00+05:30"]),
    "month ends": pd.date_range("2020", periods=3, freq="ME"),
    "spans": pd.timedelta_range(0, periods=3, freq="2h"),
    "periods": pd.period_range("2020", periods=3, freq="Q-NOV"),
    "intervals": pd.interval_range(0, 3, closed="left"),
    "arrow": pd.array([1, None, 3], "int32[pyarrow]"),
    "range": pd.RangeIndex(9, 0, -3),
}


def assert_same_frame(left, right):
    pd.testing.assert_frame_equal(left, right, check_index_type=True, check_column_type=True, check_exact=True)
    assert left.attrs == right.attrs


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("rows", [slice(None), slice(1, None), slice(0)])
def test_every_dtype_comes_back_as_column_index_and_label(name, rows):
    index = pd.Index(COLUMNS[name], name="label", tupleize_cols=False, dtype=getattr(COLUMNS[name], "dtype", None))[
        rows
    ]
    series = pd.Series(index, index, index.dtype, name=7)
    pd.testing.assert_series_equal(round_trip(series), series, check_index_type=True, check_exact=True)
    for frame in series.to_frame(), pd.DataFrame([range(len(index))], columns=index):
        assert_same_frame(round_trip(frame), frame)


def test_levels_repeated_labels_attrs_and_flags_come_back():
    frame = pd.DataFrame({"k": ["a", "a", None], "d": DAYS, "x": [1, 2, 3], "y": [0.5, 1, 2]})
    summary = frame.groupby(["k", "d"], dropna=False).agg(["min", "max"]).iloc[1:]
    summary.attrs = {"unit": "m", "seen": {1, 2}}
    for value in summary, frame[["x", "x"]], frame.set_flags(allows_duplicate_labels=False), frame[[]], pd.DataFrame():
        assert_same_frame(round_trip(value), value)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"a": pd.arrays.SparseArray([0, 0, 1])}),
        pd.DataFrame({"a": [Box(1)]}),
        pd.DataFrame({"a": DAYS.tz_convert("dateutil/Asia/Tokyo")}),
        pd.DataFrame({"a": 1}, pd.bdate_range("2024-01-01", periods=5, freq="C", holidays=["2024-01-03"])),
    ],
)
def test_what_data_cannot_express_is_pickled(frame):
    assert_same_frame(round_trip(frame, plain=False), frame)


def test_frames_that_differ_in_one_respect_differ():
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4]})
    noted = frame.copy()
    noted.attrs["unit"] = "m"
    others = [frame[["b", "a"]], frame.astype("Int64"), frame.astype("category"), frame.set_axis([1, 2]), noted]
    others += [frame.rename_axis("i"), frame.rename(columns={"a": "A"}), frame.astype(object), frame + 1, frame]
    assert len({*map(digest_of, others)}) == len(others)


@pytest.mark.parametrize("width", [3, 200])
def test_how_a_frame_was_put_together_does_not_count(width):
    whole = pd.DataFrame(np.arange(4.0 * width).reshape(4, width), copy=False)
    assert digest_of(pd.concat([whole[[i]] for i in whole], axis=1).set_axis(whole.columns, axis=1)) == digest_of(whole)
    for frame in whole, whole.assign(text="x"):
        back = round_trip(frame)
        assert_same_frame(back, frame)
        with warnings.catch_warnings(action="error"):
            back["more"] = 1


def test_a_loaded_frame_can_be_edited_and_its_file_stays(tmp_path):
    frame = pd.DataFrame({name: pd.Series(values) for name, values in COLUMNS.items()}).reindex(range(3))
    frame = frame.iloc[[0, 1, 2] * 5000].reset_index(drop=True)
    file = tmp_path / "value"
    file.write_bytes(before := stored(frame))
    back = load(str(file))
    for name in back:
        back.loc[0, name] = back.loc[2, name]
    assert back.int8[0] == 3
    assert file.read_bytes() == before


def test_columns_are_not_copied():
    frame = pd.DataFrame({"x": np.arange(1000.0), "n": range(1000)})
    numbers = np.arange(1000)
    for value, array in (frame, frame.x.to_numpy()), (pa.table({"x": numbers}), numbers):
        assert any(np.shares_memory(np.frombuffer(chunk, "u1"), array) for chunk in pack(value).chunks)


ARROW = [
    (pa.int16(), st.integers(0, 99)),
    (pa.float64(), st.floats(allow_nan=False)),
    (pa.bool_(), st.booleans()),
    (pa.null(), st.none()),
    (pa.string(), st.text(max_size=20)),
    (pa.large_binary(), st.binary(max_size=20)),
    (pa.string_view(), st.text(max_size=20)),
    (pa.timestamp("ms", "Asia/Tokyo"), st.integers(0, 10**9)),
    (pa.decimal128(5, 0), st.integers(0, 999)),
    (pa.list_(pa.int8()), st.lists(st.none() | st.integers(0, 9), max_size=3)),
    (pa.list_(pa.int8(), 2), st.lists(st.integers(0, 9), min_size=2, max_size=2)),
    (pa.struct({"s": pa.string(), "b": pa.bool_()}), st.fixed_dictionaries({"s": st.text(), "b": st.booleans()})),
    (pa.map_(pa.string(), pa.int8()), st.lists(st.tuples(st.text(), st.integers(0, 9)), max_size=2)),
]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.data())
def test_slices_and_chunks_of_arrow_arrays_count_by_their_values(data):
    kind, items = data.draw(st.sampled_from(ARROW))
    lists = st.lists(data.draw(st.sampled_from([items, st.none() | items])), max_size=10)
    before, values, after = data.draw(st.tuples(lists, lists, lists))
    cut = data.draw(st.integers(0, len(values)))
    whole = pa.array(values, kind)
    sliced = pa.array(before + values + after, kind).slice(len(before), len(values))
    assert round_trip(sliced).equals(whole)
    assert digest_of(sliced) == digest_of(whole)
    assert digest_of(pa.chunked_array([sliced[:cut], sliced[cut:]])) == digest_of(pa.chunked_array([whole]))


def test_what_lies_under_a_null_does_not_count():
    hidden = [pa.array(np.array([1, secret]), mask=np.array([False, True])) for secret in (5, 6)]
    masked = [pd.arrays.IntegerArray(np.array([1, secret]), np.array([False, True])) for secret in (5, 6)]
    assert stored(hidden[0]) == stored(hidden[1])
    assert stored(masked[0]) == stored(masked[1])


def test_arrow_tables_come_back_with_their_metadata():
    table = pa.Table.from_pandas(pd.DataFrame({"c": COLUMNS["category"], "t": DAYS}))
    for value in table, table.slice(0, 0), table.to_batches()[0], table.to_batches()[0][:0], pa.table({}):
        back = round_trip(value)
        assert type(back) is type(value)
        assert back.equals(value, check_metadata=True)
    assert round_trip(table.select([])).num_rows == round_trip(table.to_batches()[0].select([])).num_rows == 3
    assert round_trip(table["c"].chunk(0)[:0]).dictionary.to_pylist() == ["z", "b", "a"]


def test_arrow_layouts_that_cannot_be_tidied_come_back():
    runs = pa.RunEndEncodedArray.from_arrays([2, 5], ["a", None])
    union = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])
    for array in runs, union, pa.array([["a"], None], pa.list_(pa.string_view())):
        for value in array, array[1:], array[:0], pa.table({"x": pa.chunked_array([array, array])}):
            assert unpack(stored(value)).to_pylist() == value.to_pylist()


def test_a_table_with_an_extension_type_is_pickled():
    table = pa.Table.from_pandas(pd.DataFrame({"p": COLUMNS["periods"]}))
    assert round_trip(table, plain=False).equals(table)


POLARS = [
    pl.Series("", [1, None, 3], pl.UInt8),
    pl.Series("s", ["a", None, "a long text that is not in line"]),
    pl.Series("c", ["b", None, "a"], pl.Categorical),
    pl.Series("c", ["b", None, "a"], pl.Categorical(pl.Categories("own", physical=pl.UInt8))),
    pl.Series("e", ["b", None, "a"], pl.Enum(["z", "b", "a"])),
    pl.Series("t", [0, None, 2], pl.Datetime("ms", "Asia/Tokyo")),
    pl.Series("t", [dt.time(1), None, dt.time(2)]),
    pl.Series("d", [decimal.Decimal("1.5"), None, None]),
    pl.Series("l", [[1], None, []]),
    pl.Series("l", [["q", "p"], None, []], pl.List(pl.Categorical)),
    pl.Series("a", [[1, 2], None, [3, 4]], pl.Array(pl.Int8, 2)),
    pl.Series("r", [{"x": 1, "y": "a"}, None, {"x": None, "y": "b"}]),
    pl.Series("n", [None] * 3),
]


@pytest.mark.parametrize("series", POLARS, ids=lambda series: str(series.dtype))
def test_polars_comes_back(series):
    for part in series, series[1:], series[:0]:
        polars.testing.assert_series_equal(round_trip(part), part, check_exact=True)
    frame = pl.concat([series.to_frame()] * 2, rechunk=False)
    polars.testing.assert_frame_equal(round_trip(frame), frame, check_exact=True)
    assert digest_of(frame) == digest_of(frame.rechunk())


def test_polars_categories_do_not_count_by_what_else_was_seen():
    def column(*seen):
        kind = pl.Categorical(pl.Categories("seen"))
        return pl.Series([*seen, "x", "y"], dtype=kind)[len(seen) :]

    assert digest_of(column()) == digest_of(column("y", "other"))


def test_polars_that_arrow_cannot_hold_is_pickled():
    for frame in pl.DataFrame({"big": pl.Series([2**100], dtype=pl.Int128)}), pl.DataFrame():
        polars.testing.assert_frame_equal(round_trip(frame, plain=False), frame)
