import io
import os

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays
from values.stored_values import Box, round_trip, stored

from ensue.values import digest_of, load, pack, unpack


def assert_same(back, array):
    assert (type(back), back.dtype, back.shape) == (type(array), array.dtype, array.shape)
    assert repr(back.tolist()) == repr(array.tolist())


def has_titles(dtype):
    return any(len(field) > 2 or has_titles(field[0]) for field in (dtype.base.fields or {}).values())


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(arrays.arrays(arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_arrays_come_back_and_are_npy_files(array):
    for view in array, array.T, array[::-1] if array.ndim else array:
        back = round_trip(view, plain=not has_titles(array.dtype))
        assert_same(back, view)
        assert back.flags.writeable
        data = stored(view)
        if has_titles(array.dtype):
            continue
        assert_same(np.load(io.BytesIO(data[data.index(b"\x93NUMPY") :])), view)


PADDED = np.dtype([("a", "u1"), ("b", "f8", (2,)), ("c", [("d", "u1"), ("é", "i4")])], align=True)


@pytest.mark.parametrize(
    "dtype",
    [
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.int4,
        "g",
        "G",
        ">i4",
        "M8[3D]",
        "U2",
        "V3",
        PADDED,
        object,
    ],
)
def test_unusual_dtypes_come_back_as_arrays_scalars_and_themselves(dtype):
    array = np.zeros((2, 3), dtype, order="F")
    back = round_trip(array)
    assert_same(back, array)
    assert back.flags.f_contiguous
    scalar = round_trip(array[0, 0])
    assert (type(scalar), scalar) == (type(array[0, 0]), array[0, 0])
    assert round_trip(array.dtype, plain=dtype is not object) == array.dtype


@pytest.mark.parametrize("dtype", [PADDED, "g", "G"])
def test_padding_does_not_count(dtype):
    clean, dirty = (np.frombuffer(bytearray([fill]) * 2 * np.dtype(dtype).itemsize, dtype) for fill in (0, 255))
    for array in clean, dirty:
        for part in [array["a"], array["b"], array["c"]["d"], array["c"]["é"]] if dtype is PADDED else [array]:
            part[:] = 1
    assert digest_of(clean) == digest_of(dirty)


def test_masked_arrays_come_back():
    plain = np.ma.array([1, 2], dtype="i1")
    for array in plain, np.ma.array([1.5, 2], mask=[0, 1], fill_value=7, hard_mask=True), np.ma.array([1], mask=[0]):
        back = round_trip(array)
        assert_same(back, array)
        assert (back.fill_value, back.hardmask, back.mask.shape) == (array.fill_value, array.hardmask, array.mask.shape)


def test_what_data_cannot_express_is_pickled():
    values = [np.rec.array([(1, 2.0)]), np.array(["a"], np.dtypes.StringDType()), np.array([Box(1)])]
    values += [np.zeros(1, np.dtype("i4", metadata={"unit": "m"})), np.zeros(1, [("o", object)])]
    for array in values:
        back = round_trip(array, plain=False)
        assert_same(back, array)
        assert back.dtype.metadata == array.dtype.metadata


def test_jax_arrays_are_numpy_arrays():
    import jax

    array = jax.numpy.arange(6, dtype="bfloat16").reshape(2, 3)
    assert_same(round_trip(array), np.asarray(array))
    key = jax.random.key(1)
    assert round_trip(key, plain=False) == key


@pytest.mark.parametrize("wrap", [lambda *arrays: arrays, lambda *arrays: Box(arrays)])
def test_a_large_array_is_stored_without_a_copy_and_mapped_privately(tmp_path, wrap):
    array = np.arange(300_000.0)
    chunks = pack(wrap(b"odd", array, array.copy())).chunks
    assert sum(len(chunk) == array.nbytes for chunk in chunks) == 1
    assert any(np.shares_memory(np.frombuffer(chunk, "u1"), array) for chunk in pack(wrap(array)).chunks)
    file = tmp_path / "value"
    file.write_bytes(before := b"".join(chunks))

    loaded = load(str(file))
    _, first, second = getattr(loaded, "content", loaded)
    first += 1

    assert first.ctypes.data % 64 == 0
    assert not first.flags.owndata
    assert (first[0], second[0]) == (1, 0)
    assert file.read_bytes() == before


@pytest.mark.slow
def test_many_loaded_arrays_do_not_use_up_descriptors(tmp_path):
    file = tmp_path / "value"
    file.write_bytes(stored(np.zeros(1 << 20, "u1")))
    loaded = [load(str(file)) for _ in range(260)]
    assert len(os.listdir("/dev/fd")) < 250 < len(loaded)


def test_unpacking_leaves_the_bytes_alone():
    data = stored(np.zeros(9))
    unpack(data)[:] = 1
    assert not unpack(data).any()
