import tracemalloc

import numpy as np
import pytest
from models.toy import Toy, error, mlp, normal, saved, stock, tflite
from models.verbs import compare, cut, quantize, run

from ensue.errors import Mistake

PIXELS = np.random.default_rng(0).integers(0, 256, (70, 4, 6, 1))


@pytest.fixture
def echo(tmp_path):
    toy = Toy()
    return toy.save(tmp_path / "echo.tflite", toy.op("ABS", "y", [toy.input("x", [1, 4, 6, 1])]))


@pytest.mark.parametrize(
    "form",
    [
        PIXELS.astype("uint8"),
        PIXELS.astype("float64"),
        PIXELS.astype(">f4"),
        PIXELS[:, None],
        PIXELS[..., 0],
        np.asfortranarray(PIXELS),
    ],
)
def test_samples_work_as_people_save_them(tmp_path, echo, form):
    np.savez_compressed(tmp_path / "packed.npz", form)
    files = saved(tmp_path / "a.npy", form), saved(tmp_path / "b.npz", labels=np.arange(70), images=form)
    for data in (*files, tmp_path / "packed.npz"):
        np.testing.assert_array_equal(run(echo, data), PIXELS)


def test_one_sample_needs_no_axis_of_samples(tmp_path, echo):
    np.testing.assert_array_equal(run(echo, saved(tmp_path / "a.npy", np.asfortranarray(PIXELS[0]))), PIXELS[:1])


def spoiled(value):
    x = PIXELS.astype("float64")
    x[41, 2, 3] = value
    return x


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"x": PIXELS.reshape(70, 6, 4, 1)}, r"\(6, 4, 1\).*\(1, 4, 6, 1\)"),
        ({"x": spoiled(np.nan)}, "sample 41 .* has NaN"),
        ({"x": spoiled(np.inf)}, "sample 41 .* infinite"),
        ({"x": spoiled(1e300)}, "sample 41 .* float32.* cannot hold"),
        ({"x": PIXELS[:0]}, "no samples"),
        ({}, "no samples"),
        ({"x": PIXELS.astype(object)}, "object"),
        ({"train": PIXELS, "test": PIXELS}, "takes 'x'.*holds 'train'.*'test'"),
    ],
)
def test_bad_samples_are_named(tmp_path, echo, arrays, message):
    with pytest.raises(Mistake, match=message):
        run(echo, saved(tmp_path / "data.npz", **arrays))


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_a_cut_file_of_samples_is_named(tmp_path, echo, name):
    data = saved(tmp_path / name, PIXELS) if name == "a.npy" else saved(tmp_path / name, x=PIXELS)
    whole = data.read_bytes()
    for length in (0, 3, 40, len(whole) - 9):
        data.write_bytes(whole[:length])
        with pytest.raises(Mistake, match=f"{name} is not a whole"):
            run(echo, data)


def test_several_inputs_are_matched_by_name_never_by_order(tmp_path):
    toy, a, b = Toy(), normal(9, 3), normal(9, 3, seed=2)
    first, second = toy.input("serving_default_a:0", [1, 3]), toy.input("args_1", [1, 3])
    result = toy.op("SUB", "out", [first, second], tflite.SubOptionsT())
    toy.sign({"b": second, "alpha": first}, {"difference": result})
    model = toy.save(tmp_path / "m.tflite", result)

    np.testing.assert_array_equal(run(model, saved(tmp_path / "s.npz", b=b, a=a)), a - b)
    written = np.load(run(quantize(model, tmp_path / "s.npz"), {"b": b, "alpha": a}, tmp_path / "out.npz"))
    np.testing.assert_allclose(written["difference"], a - b, atol=0.05)
    with pytest.raises(Mistake, match="takes 'alpha'.*'b'.*holds 'arr_0'"):
        run(model, {"arr_0": a, "arr_1": b})
    with pytest.raises(Mistake, match="same number of samples"):
        run(model, {"a": a, "b": b[1:]})


def test_integer_inputs_take_whole_numbers_only(tmp_path):
    toy = Toy()
    ids = toy.input("ids", [1], "int32")
    model = toy.save(
        tmp_path / "m.tflite", toy.op("GATHER", "y", [toy.constant([5, 7]), ids], tflite.GatherOptionsT(), [1])
    )
    assert run(model, np.array([1.0, 0.0])).tolist() == [7, 5]
    with pytest.raises(Mistake, match="sample 1 .*int32"):
        run(model, np.array([1.0, 0.5]))
    with pytest.raises(Mistake, match="cannot run .* on sample 2"):
        run(model, np.array([1, 0, 9]))


def test_a_fixed_batch_takes_any_number_of_rows(tmp_path):
    single, batched, x = mlp(tmp_path / "1.tflite"), mlp(tmp_path / "8.tflite", batch=8), normal(21, 16)
    np.testing.assert_allclose(run(batched, x), run(single, x), atol=1e-5)
    one, eight = (compare(m, quantize(m, x), x)["layers"][-1]["mse"] for m in (single, batched))
    assert eight == pytest.approx(one, rel=0.1)


def test_an_output_for_a_whole_batch_needs_whole_batches(tmp_path):
    toy, x = Toy(), normal(12, 2)
    total = toy.op("SUM", "y", [toy.input("x", [4, 2]), toy.constant([0], "int32")], tflite.ReducerOptionsT(), [2])
    model = toy.save(tmp_path / "m.tflite", total)
    np.testing.assert_allclose(np.load(run(model, x, tmp_path / "y.npy")), x.reshape(3, 4, 2).sum(1), atol=1e-5)
    with pytest.raises(Mistake, match="multiple of 4"):
        run(model, x[:11])


def test_free_axes_take_the_size_of_the_samples(tmp_path):
    toy, x = Toy(), normal(5, 6, 7, 2)
    image = toy.input("x", [1, 1, 1, 2], shapeSignature=[-1, -1, -1, 2])
    model = toy.save(tmp_path / "m.tflite", toy.conv("b", toy.conv("a", image, 3), 3))
    assert run(quantize(model, x), x).shape == (5, 6, 7, 3)
    assert all(layer["snr_db"] > 30 for layer in compare(model, quantize(model, x), x, "int-per-layer")["layers"])


def test_the_sample_that_gives_nan_is_named(tmp_path):
    toy, x = Toy(), np.ones((6, 2))
    model = toy.save(tmp_path / "m.tflite", toy.dense("y", toy.op("LOG", "log", [toy.input("x", [1, 2])]), 2))
    rough = quantize(model, x)
    x[4] = -1
    for verb in (run, quantize, lambda model, x: compare(model, rough, x)):
        with pytest.raises(Mistake, match="sample 4 .* NaN"):
            verb(model, x)


def variable_state(toy, x):
    weights = [toy.constant(toy.weights(4, 4)) for _ in "ab"]
    state = toy.tensor("state", [1, 4], isVariable=True)
    return toy.op("RNN", "memory", [x, *weights, toy.constant([0] * 4), state], tflite.RNNOptionsT(4))


def resource_state(toy, x):
    def handle():
        return toy.op("VAR_HANDLE", "handle", [], tflite.VarHandleOptionsT("", "sum"), [], "resource")

    main, start = toy.graph, toy.subgraph()
    toy.apply("ASSIGN_VARIABLE", [handle(), toy.constant([[1] * 4])], [])
    toy.graph = main
    toy.apply("CALL_ONCE", [], [], tflite.CallOnceOptionsT(start))
    variable = handle()
    total = toy.add("memory", toy.op("READ_VARIABLE", "before", [variable], shape=[1, 4]), x)
    toy.apply("ASSIGN_VARIABLE", [variable, total], [])
    return total


@pytest.mark.parametrize("state", [variable_state, resource_state])
def test_state_is_reset_before_each_sample(tmp_path, state):
    toy, x = Toy(), normal(12, 4)
    model = toy.save(tmp_path / "m.tflite", toy.dense("y", state(toy, toy.dense("a", toy.input("x", [1, 4]), 4)), 3))
    for same in (model, cut(model, "whole.tflite")):
        np.testing.assert_array_equal(run(same, x), stock(model, x)[0])
    rough = quantize(model, x)
    assert rough.read_bytes() == quantize(model, x[::-1], "reversed.tflite").read_bytes()
    assert error(model, rough, x) < 1e-3
    for mode in ("whole-model", "int-per-layer", "float-per-layer"):
        assert all((layer["snr_db"] or 99) > 30 for layer in compare(model, rough, x, mode)["layers"])


def test_ten_times_the_samples_need_no_more_memory(tmp_path):
    toy = Toy()
    model = toy.save(tmp_path / "m.tflite", toy.conv("y", toy.input("x", [1, 32, 32, 3]), 3))

    def peak(count):
        data = saved(tmp_path / "s.npz", x=normal(count, 32, 32, 3))
        tracemalloc.start()
        try:
            compare(model, quantize(model, data, max_error=1), data, dump=tmp_path)
            run(model, data, tmp_path / "out.npz")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(8)  # imports
    assert peak(300) < peak(30) + 500_000  # The samples grow by 3.3 MB.
