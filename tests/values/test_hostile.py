"""Bytes from an unsigned shared entry are checked before they are loaded."""

import datetime as dt
import decimal
import random
import struct
import sys
import zoneinfo
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from values.stored_values import Box, stored

from ensue.errors import Unstorable
from ensue.values import is_plain, kinds, unpack
from ensue.values.primitives import Blob

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def forge(monkeypatch):
    """Store any parts under any kind, as a hostile writer could."""
    monkeypatch.setitem(kinds._SPLITS, Box, lambda box: box.content)
    return lambda *parts: stored(Box(parts))


def with_root(root):
    return struct.pack("<8sBcQQ", b"ENSUEVAL", 1, b"D", len(root), 0) + root


def assert_refused(data):
    assert not is_plain(data)
    with pytest.raises(Unstorable, match="cannot be loaded"):
        unpack(data)


def test_a_pickle_is_not_run_whatever_its_header_says(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    data = stored(Trap())
    assert not is_plain(data)
    assert_refused(data[:9] + b"D" + data[10:])
    assert not (tmp_path / "ran").exists()


def test_files_are_checked_like_bytes(tmp_path):
    file = tmp_path / "value"
    assert not is_plain(str(file))
    for data, plain in (b"", False), (stored(Box(1)), False), (stored(np.zeros(200_000)), True):
        file.write_bytes(data)
        assert is_plain(str(file)) == plain


def test_a_cut_extended_or_newer_value_is_refused():
    data = stored({"a": np.arange(5), "b": ["text"] * 99})
    for size in range(len(data)):
        assert_refused(data[:size])
    assert_refused(data + b"\0")
    with pytest.raises(Unstorable, match="version 2"):
        unpack(data[:8] + b"\2" + data[9:])


def test_bytes_are_never_taken_for_pointers(forge):
    for layout in "|O", "O", "<i8,O", "|T", ("repeated", "|O", (1,)), ("ml_dtypes", "finfo"):
        assert_refused(forge("arrays.array", layout, (1,), False, Blob(b"A" * 64)))
    assert_refused(forge("arrays.array", "<i8", (9,), False, Blob(b"A" * 64)))
    assert_refused(forge("arrays.array", "<i8", (-1, -9), False, Blob(b"A" * 64)))
    assert_refused(forge("frames.levels", [pd.Index([1])], [np.array([7])], [None], None))
    assert_refused(forge("frames.categorical", np.array([7]), pd.Index([1]), False))


def test_nothing_is_imported_or_opened_by_name(forge):
    assert_refused(forge("this.s"))
    assert_refused(forge("pickles.restore", b""))
    assert_refused(forge("standard.ZoneInfo", "../../etc/hostname"))
    assert_refused(forge("frames.timestamp", np.datetime64(0, "s"), "dateutil/UTC"))
    assert "this" not in sys.modules


def ipc(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def test_an_arrow_extension_is_refused_before_its_class_is_called(forge):
    class Trap(pa.ExtensionType):
        calls = 0

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, data):
            cls.calls += 1
            return cls(storage, "test.trap")

    marked = pa.field("x", pa.int8(), metadata={"ARROW:extension:name": "test.trap"})
    data = ipc(pa.table([[[1]]], pa.schema({"nested": pa.list_(marked)})))
    pa.register_extension_type(Trap(pa.int8(), "test.trap"))
    try:
        assert_refused(forge("tables.arrow", "table", Blob(data)))
        assert Trap.calls == 0
        pa.ipc.open_stream(data).read_all()
        assert Trap.calls > 0
    finally:
        pa.unregister_extension_type("test.trap")


def test_arrow_offsets_must_stay_in_their_buffers(forge):
    data = ipc(pa.table({"s": ["abc", "de"]}))
    assert is_plain(forge("tables.arrow", "table", Blob(data)))
    bad = data.replace(struct.pack("<3i", 0, 3, 5), struct.pack("<3i", 0, 1 << 30, 5))
    assert not is_plain(forge("tables.arrow", "table", Blob(bad)))


def test_damaged_polars_metadata_is_an_ordinary_error(forge):
    field = pa.field("c", pa.dictionary(pa.uint8(), pa.string()), metadata={"_PL_ENUM_VALUES2": "x;y"})
    table = pa.schema([field]).empty_table()
    with pytest.raises(Unstorable, match="cannot be loaded"):
        unpack(forge("tables.polars", table, table, False))


def test_small_files_cannot_stand_for_vast_values(forge, monkeypatch):
    assert_refused(with_root((b"(" + struct.pack("<Q", 1)) * 100_000 + b"N"))
    assert_refused(with_root(b"D" + struct.pack("<Q", 1 << 40)))
    assert_refused(forge("tuples", range(1 << 40)))
    assert_refused(forge("bytearray", 1 << 40))
    doubled = [Blob(bytes(10_000))]
    for _ in range(60):
        doubled = [doubled, doubled, "x" * 250]
    with monkeypatch.context() as patch:
        patch.setattr("ensue.values.encode.allowance", lambda size: float("inf"))
        data = stored(doubled)
    assert_refused(data)


def samples():
    days = pd.date_range("2024", periods=2, tz="UTC")
    frame = pd.DataFrame({"s": ["a", None], "c": pd.Categorical([1, 2]), "n": pd.array([1, None]), "d": days})
    return [
        [None, 1, 2.5, "a", b"b", {3: (4,)}, {5}, [*range(20)], ["x"] * 20, [{"k": 1.5}] * 20, 2**70, "y" * 300],
        [Path("a"), dt.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")), decimal.Decimal(1), range(3)],
        [np.zeros(2, [("a", "i1", 2)]), np.float32(1), np.ma.array([1], mask=[1]), np.array([None])],
        [frame, frame.set_index(["s", "c"]), days, pd.cut([1, 2], 2), days[0], pd.period_range("2020", periods=2)],
        pa.table({"l": [[1], None], "s": pa.array(["a", "b"]).dictionary_encode()}),
    ]


def test_fuzzed_bytes_are_refused_or_load(rounds=600):
    chance = random.Random(0)
    verdicts = set()
    for original in map(stored, samples()):
        for _ in range(rounds):
            data = bytearray(original)
            for _ in range(chance.choice([1, 1, 2, 5])):
                data[chance.randrange(len(data))] = chance.choice(
                    [0, 1, 255, chance.choice(data), chance.randrange(256)]
                )
            verdicts.add(plain := is_plain(bytes(data)))
            if plain:
                unpack(bytes(data))
    assert verdicts == {True, False}


def test_fuzzed_parts_are_refused_or_load(forge, rounds=1500):
    """Damage that byte flips seldom reach: every kind, with one part swapped for a sound value of another type."""
    pending, found, spares = samples(), [], [-1, 1 << 40, range(1 << 40), "dateutil/UTC", np.zeros((1 << 40, 0))]
    while pending:
        value = pending.pop()
        spares.append(value)
        if parts := kinds.split(value):
            found.append(parts)
            pending += parts[1:]
        elif type(value) is list:
            pending += value[:12]
    chance = random.Random(0)
    verdicts = set()
    for _ in range(rounds):
        parts = [*chance.choice(found)]
        parts[chance.randrange(len(parts))] = chance.choice(chance.choice([spares, spares[:5]]))
        verdicts.add(plain := is_plain(data := forge(*parts)))
        if plain:
            unpack(data)
    assert verdicts == {True, False}
