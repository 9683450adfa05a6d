import datetime as dt
import decimal
import doctest
import functools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from values.stored_values import Box, Colour, Node, Order, Point

from ensue.values import preview, to_json

TABLE = {"k": ["a", "b"], "x": [1.5, None]}
RECORDS = [{"k": "a", "x": 1.5}, {"k": "b", "x": None}]
DAY = dt.date(2024, 1, 2)


def parsed(value):
    return json.loads(to_json(value), parse_constant=pytest.fail)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.one_of(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.text()),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=10,
    )
)
def test_json_values_are_written_as_json_writes_them(value):
    assert to_json(value) == json.dumps(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([float("nan"), float("inf"), np.float32("nan"), np.array([np.inf])], [None, None, None, [None]]),
        ((Path("a/b"), DAY, dt.timedelta(minutes=1), decimal.Decimal("1.10")), ["a/b", "2024-01-02", 60, "1.10"]),
        (Box(Point(Colour.RED, {10, 9})), {"content": ["red", [9, 10]]}),
        ({1: 1, None: 2, (1, "a"): 3, DAY: 4}, {"1": 1, "null": 2, '[1, "a"]': 3, "2024-01-02": 4}),
        (Order(number=1, tags={"a"}), {"number": 1, "tags": ["a"]}),
        (
            [np.eye(2, dtype=ml_dtypes.bfloat16), np.array(2), np.bool_(1), np.longdouble(1)],
            [[[1, 0], [0, 1]], 2, True, 1],
        ),
        (np.array(["2024-01-02", "NaT"], "M8[D]"), ["2024-01-02", None]),
        (np.array([(1, "a")], [("n", "i1"), ("s", "U1")]), [{"n": 1, "s": "a"}]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (pd.DataFrame(TABLE), RECORDS),
        (pd.DataFrame(TABLE).set_index("k"), RECORDS),
        (pd.DataFrame(TABLE).set_index("k").x, {"a": 1.5, "b": None}),
        (pd.Series([pd.Timestamp(DAY), pd.NaT]), ["2024-01-02T00:00:00", None]),
        (pd.Series([1, None], dtype="Int8"), [1, None]),
        (pl.DataFrame(TABLE), RECORDS),
        (pa.table(TABLE), RECORDS),
        ([pl.Series([1]), pa.array([2])], [[1], [2]]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_json_forms(value, expected):
    assert parsed(value) == expected


def test_some_values_have_no_json_and_all_have_a_short_preview():
    class Broken:
        def __repr__(self):
            raise RuntimeError

    loop = []
    loop.append(loop)
    doubled = functools.reduce(lambda value, _: [value] * 1000, range(9), [0] * 1000)
    for value in (
        b"x" * 10**6,
        1j,
        Node(),
        Broken(),
        loop,
        doubled,
        {1: 1, "1": 2},
        10**5000,
        pd.DataFrame(TABLE)[["x", "x"]],
    ):
        assert to_json(value) is None
        assert 0 < len(preview(value)) <= 2000


def test_deep_values_have_json():
    assert to_json(functools.reduce(lambda value, _: [value], range(5000), 1)) == "[" * 5000 + "1" + "]" * 5000


def test_a_preview_keeps_order_and_cuts_length():
    assert preview({"b": 1, "a": [*range(99)]}) == "{'b': 1, 'a': [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ...]}"


def test_the_manual():
    result = doctest.testfile(str(Path(__file__).parents[2] / "docs/values.md"), module_relative=False)
    assert result.attempted > 0 == result.failed
