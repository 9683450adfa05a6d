from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from ensue import EnsueError, Mistake, out, tensor
from ensue.tensor import files, trees

ARRAYS = {
    "file": np.arange(6, dtype="int8").reshape(2, 3).T,
    "a/b": np.float64(2.5).reshape(()),
    "empty": np.zeros((0, 2), "float16"),
    "flags": np.array([True, False]),
}


def header_of(path):
    return files.shapes(path, lambda size: path.read_bytes()[:size])


def assert_same(found, expected):
    assert trees.outline(found) == trees.outline(expected)
    for name, array in expected.items():
        assert_array_equal(found[name], array)


@pytest.mark.parametrize(("name", "reader"), [("a.npz", np.load), ("a.safetensors", safetensors.numpy.load_file)])
def test_other_readers_agree_with_ours(tmp_path, name, reader):
    files.write(ARRAYS, path := tmp_path / name)
    assert_same(dict(reader(path)), ARRAYS)
    assert_same(files.read(path), ARRAYS)
    assert header_of(path) == trees.outline(ARRAYS)


def test_files_of_other_writers(tmp_path):
    arrays = {"b": np.ones((2, 2), "uint16"), "a": np.ones(3, jnp.bfloat16)}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors", metadata={"format": "np"})
    assert_same(files.read(tmp_path / "a.safetensors"), arrays)
    np.savez_compressed(tmp_path / "a.npz", b=arrays["b"])
    assert_same(files.read(tmp_path / "a.npz"), {"b": arrays["b"]})


@pytest.mark.parametrize("array", [np.arange(6, dtype=">f4").reshape(2, 3).T, np.zeros((0, 3), "f4"), np.float32(3)])
def test_any_layout_of_npy_reaches_an_op(bench, array):
    assert_array_equal(bench.value(tensor.op(lambda a: a + 1)(tensor.load(bench.file("a.npy", array)))), array + 1)


def test_a_file_is_mapped_and_never_written(tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros(4))
    array = files.read(path)
    array += 1
    assert isinstance(array.base, np.memmap) and not np.load(path).any()


def test_a_tree_is_saved_under_dotted_names(bench):
    layers = tensor.op(lambda: {"layers": [jnp.ones(2, jnp.bfloat16), jnp.zeros(1)]})()
    again = bench.value(tensor.load(tensor.save(layers, out("m.safetensors"))))
    assert {name: str(array.dtype) for name, array in again.items()} == {"layers.0": "bfloat16", "layers.1": "float32"}


@pytest.mark.parametrize(
    ("value", "words"), [(np.ones(2, jnp.bfloat16), "save it as .safetensors"), ({"a": np.ones(2)}, "use .npz")]
)
def test_what_npy_would_lose_is_refused_early(bench, value, words):
    tensor.save(value, out("a.npy"))
    with pytest.raises(Mistake, match=words):
        bench.plan()


@pytest.mark.parametrize("suffix", files.SUFFIXES)
@pytest.mark.parametrize("size", [0, 5, 40, -3])
def test_a_cut_file_is_named(tmp_path, suffix, size):
    files.write(np.arange(4.0), path := tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(EnsueError, match=f"a{suffix} cannot be read"):
        files.read(path)


def test_a_pickle_is_never_loaded(bench):
    bench.file("a.npy", np.array([{}], object))
    with pytest.raises(EnsueError, match="has the dtype object"):
        files.read(Path("a.npy"))
