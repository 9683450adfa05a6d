import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from models.toy import RELU, Toy, cnn, error, mlp, normal, relative_error, stock, tflite
from models.verbs import compare, inspect, quantize, run, types

from ensue.errors import Mistake


def grid(model, name):
    return next(tensor["quantization"] for tensor in inspect(model)["tensors"] if tensor["name"] == name)


def test_a_model_without_a_signature_comes_out_small_close_and_with_the_same_ends(tmp_path):
    model = cnn(tmp_path / "m.tflite")
    report = quantize(model, normal(40, 8, 8, 3), report=True)
    rough = tmp_path / "int8.tflite"
    assert report["bytes"] == rough.stat().st_size < 0.4 * model.stat().st_size
    assert (report["int8_layers"], report["float_layers"]) == (7, [])
    assert report["error"] == pytest.approx(error(model, rough, normal(40, 8, 8, 3)), rel=1e-3)
    assert error(model, rough, normal(10, 8, 8, 3, seed=5)) < 0.01
    assert [name for name, kind in types(rough).items() if kind != "int8"] == ["logits"]


def test_ranges_are_the_true_ones_in_any_order_unless_clipped(tmp_path):
    model, x = mlp(tmp_path / "m.tflite"), normal(200, 16)
    x[0, 0] = 500
    plain = quantize(model, x)
    assert grid(plain, "x_quantized")["scale"] == pytest.approx([(500 - x.min()) / 255])
    clipped = quantize(model, x, "clipped.tflite", clip=0.5)
    assert grid(clipped, "x_quantized")["scale"] == pytest.approx(
        [np.ptp(np.percentile(x, [0.5, 99.5])) / 255], rel=0.07
    )
    for clip, made in ((0, plain), (0.5, clipped)):
        assert quantize(model, np.roll(x, 77, 0), "again.tflite", clip=clip).read_bytes() == made.read_bytes()


def test_a_layer_is_kept_in_float_by_its_exact_name(tmp_path):
    toy, x = Toy(), normal(8, 4)
    model = toy.save(
        tmp_path / "m.tflite", toy.dense("y", toy.dense("a.*;b", toy.dense("a.*;b1", toy.input("x", [1, 4]), 4), 4), 4)
    )
    kinds = types(quantize(model, x, keep_float=["a.*;b"]))
    assert (kinds["a.*;b1"], kinds["a.*;b"]) == ("int8", "float32")
    for names, message in (["x"], "not a layer"), (["y", "a.*;b", "a.*;b1"], "left to quantize"):
        with pytest.raises(Mistake, match=message):
            quantize(model, x, keep_float=names)


def test_int8_ends_take_real_or_stored_samples(tmp_path):
    model, x = mlp(tmp_path / "m.tflite"), normal(30, 16)
    rough = quantize(model, x, io="int8")
    assert set(types(rough).values()) == {"int8"}
    np.testing.assert_allclose(run(rough, x), run(model, x), atol=0.2)
    (scale,), (zero,), _ = grid(rough, "x").values()
    np.testing.assert_array_equal(run(rough, np.rint(x / scale + zero).clip(-128, 127).astype("int8")), run(rough, x))
    with pytest.raises(Mistake, match="already quantized"):
        quantize(rough, x, "twice.tflite")


@pytest.mark.parametrize("stored", ["float16", "int8"])
def test_weights_that_were_stored_small_are_quantized(tmp_path, stored):
    toy, x = Toy(), normal(20, 8)
    if stored == "float16":
        weights = toy.op("DEQUANTIZE", "w", [toy.constant(toy.weights(8, 8), stored)])
    else:
        scale = tflite.QuantizationParametersT(scale=[0.01], zeroPoint=[0])
        weights = toy.constant(toy.weights(8, 8) * 100, stored, quantization=scale)
    model = toy.save(tmp_path / "m.tflite", toy.dense("y", toy.input("x", [1, 8]), 8, weights=weights))
    rough = quantize(model, x)
    assert types(rough) == {"x_quantized": "int8", "y_int8": "int8", "y": "float32"}
    assert error(model, rough, x) < 1e-3


def test_a_large_bias_beside_tiny_weights_does_not_saturate(tmp_path):
    toy, x = Toy(), normal(20, 8)
    weights = toy.weights(3, 8) * [[1], [1e-9], [0]]
    model = toy.save(tmp_path / "m.tflite", toy.dense("y", toy.input("x", [1, 8]), 3, weights=weights, bias=[0, 2, -2]))
    np.testing.assert_allclose(stock(quantize(model, x), x)[0][:, 1:], [[2, -2]] * 20, atol=0.03)


def test_a_layer_that_is_always_zero_loads(tmp_path):
    toy, x = Toy(), normal(20, 8)
    start = toy.input("x", [1, 8])
    dead = toy.dense("dead", start, 8, RELU, bias=[-99] * 8)
    model = toy.save(tmp_path / "m.tflite", toy.add("y", toy.dense("after", dead, 8), start))
    assert error(model, quantize(model, x, kernels="builtin"), x) < 1e-3


def test_large_weights_stay_inside_the_flatbuffer_and_aligned(tmp_path):
    toy = Toy()
    model = toy.save(tmp_path / "m.tflite", toy.dense("y", toy.input("x", [1, 601]), 601))
    content = quantize(model, normal(2, 601)).read_bytes()
    flat, start = tflite.ModelT.InitFromPackedBuf(content), np.frombuffer(content, "uint8").ctypes.data
    weights = [buffer.data for buffer in flat.buffers if buffer.data is not None]
    assert max(map(len, weights)) == 601 * 601
    assert {(data.ctypes.data - start) % 16 for data in weights} == {0}


def test_signatures_and_attached_files_survive(tmp_path):
    toy, x = Toy(), normal(8, 4)
    weights = toy.constant(toy.weights(4, 4))
    start = toy.input("x", [1, 4])
    result = toy.dense("y", start, 4, weights=weights)
    toy.sign({"in": start}, {"out": result})
    shared, second = toy.graph.tensors[weights].buffer, toy.subgraph()
    toy.graph.outputs = [toy.dense("y", toy.input("x", [1, 4]), 4, weights=toy.tensor("w", [4, 4], buffer=shared))]
    toy.sign({"in": 0}, {"out": toy.graph.outputs[0]}, "other", second)
    model = toy.save(tmp_path / "m.tflite", result)
    with zipfile.ZipFile(model, "a") as attached:
        attached.writestr("labels.txt", "cat")

    rough = quantize(model, x)

    assert zipfile.ZipFile(rough).read("labels.txt") == b"cat"
    for key, tolerance in (("serving_default", 0.05), ("other", 0)):
        runners = (Interpreter(model_path=str(path)).get_signature_runner(key) for path in (model, rough))
        np.testing.assert_allclose(*(runner(**{"in": x[:1]})["out"] for runner in runners), atol=tolerance)


def test_the_search_rescues_a_model_whose_one_layer_has_outliers(tmp_path):
    model, x, unseen = mlp(tmp_path / "m.tflite", outlier=300, depth=8), normal(200, 16), normal(60, 16, seed=9)
    assert error(model, quantize(model, x), unseen) > 0.1

    report = quantize(model, x, max_error=0.02, report=True)

    assert [layer["name"] for layer in report["float_layers"]] == ["d1", "d2"]
    assert report["error"] <= 0.02 and error(model, tmp_path / "int8.tflite", unseen) <= 0.02


def test_the_search_clips_where_that_alone_will_do(tmp_path):
    toy, x = Toy(), normal(400, 16)
    x[::50, 0] = 3000
    weights = toy.weights(16, 16) * ([0] + [1] * 15)
    model = toy.save(tmp_path / "m.tflite", toy.dense("y", toy.input("x", [1, 16]), 16, weights=weights))
    x[::100, 0] = 0
    report = quantize(model, x, max_error=0.01, report=True)
    assert report["clip"] > 0 and not report["float_layers"]


def test_a_loose_bound_keeps_nothing_and_an_impossible_one_gives_the_best_model(tmp_path):
    model, x = mlp(tmp_path / "m.tflite"), normal(40, 16)
    assert quantize(model, x, max_error=0.5, report=True)["float_layers"] == []
    best = quantize(model, x, max_error=1e-12, report=True)
    assert not best["bound"]["met"] and best["bound"]["more_samples"] is None and len(best["float_layers"]) == 3
    with pytest.raises(Mistake, match="at least 8"):
        quantize(model, x[:7], max_error=0.5)


def csr(values):
    """Return the sparsity of a matrix whose rows are compressed, and the values that it keeps."""
    rows, columns = np.nonzero(values)
    kind = tflite.SparseIndexVector.Int32Vector
    segments = tflite.Int32VectorT(np.searchsorted(rows, range(len(values) + 1)).tolist())
    axes = [
        tflite.DimensionMetadataT(tflite.DimensionType.DENSE, len(values)),
        tflite.DimensionMetadataT(
            tflite.DimensionType.SPARSE_CSR, 0, kind, segments, kind, tflite.Int32VectorT(columns.tolist())
        ),
    ]
    return tflite.SparsityParametersT([0, 1], dimMetadata=axes), values[rows, columns]


@pytest.mark.parametrize("form", ["read directly", "float32", "float16"])
def test_sparse_weights_are_quantized(tmp_path, form):
    toy, x = Toy(), normal(20, 8)
    dense = (toy.weights(6, 8) * (toy.random.random((6, 8)) < 0.4)).astype("float16").astype("float32")
    sparsity, kept = csr(dense)
    dtype = "float16" if form == "float16" else "float32"
    weights = toy.constant(kept, dtype, sparsity=sparsity)
    toy.graph.tensors[weights].shape = [6, 8]
    if form != "read directly":
        weights = toy.op("DENSIFY", "unpacked", [weights], dtype=dtype)
    if form == "float16":
        weights = toy.op("DEQUANTIZE", "wide", [weights])
    model = toy.save(tmp_path / "m.tflite", toy.dense("y", toy.input("x", [1, 8]), 6, weights=weights, bias=[0] * 6))

    assert quantize(model, x, report=True)["float_layers"] == []

    assert types(tmp_path / "int8.tflite") == {"x_quantized": "int8", "y_int8": "int8", "y": "float32"}
    np.testing.assert_allclose(stock(tmp_path / "int8.tflite", x)[0], x @ dense.T, atol=0.03)


@pytest.mark.parametrize(
    "recipe, weights, activations, worst",
    [
        ("int16", "int8", "int16", 3e-3),
        ("integer-only", "int8", "int8", 0.01),
        ("dynamic", "int8", "float32", 0.01),
        ("weight-only", "int8", "float32", 3e-3),
        ("int4", "int4", "float32", 0.5),
    ],
)
def test_each_recipe_gives_its_types_and_can_be_compared_and_searched(tmp_path, recipe, weights, activations, worst):
    model, x = cnn(tmp_path / "m.tflite"), normal(24, 8, 8, 3)
    io = "int8" if recipe == "integer-only" else "float"
    rough = quantize(model, x, recipe=recipe, io=io)
    stored = [tensor for tensor in inspect(rough)["tensors"] if tensor["bytes"] and len(tensor["shape"]) > 1]
    assert {tensor["dtype"] for tensor in stored} == {weights} and types(rough)["left"] == activations
    assert 0 < relative_error(run(model, x), run(rough, x)) < worst
    for mode in ("whole-model", "int-per-layer", "float-per-layer"):
        found = compare(model, rough, x[:2], mode)
        assert not found["unmatched"] and 12 < found["layers"][1]["snr_db"] < 80
    best = quantize(model, x, recipe=recipe, io=io, max_error=0, report=True)
    assert any(layer["reason"] == "search" for layer in best["float_layers"]) == (recipe != "integer-only")


def test_integer_only_names_the_op_that_is_in_the_way(tmp_path):
    toy = Toy()
    model = toy.save(tmp_path / "m.tflite", toy.op("SIN", "wave", [toy.dense("y", toy.input("x", [1, 4]), 4)]))
    with pytest.raises(Mistake, match="SIN in layer wave has no integer form"):
        quantize(model, normal(8, 4), recipe="integer-only", io="int8")


@pytest.mark.parametrize("mask", [-1e9, -np.inf])
def test_the_layers_around_a_mask_stay_in_float(tmp_path, mask):
    toy, x = Toy(), normal(20, 8)
    masked = toy.add("masked", toy.dense("scores", toy.input("x", [1, 8]), 4), toy.constant([[0, 0, 0, mask]]))
    shares = toy.op("SOFTMAX", "shares", [masked], tflite.SoftmaxOptionsT(1.0))
    model = toy.save(tmp_path / "m.tflite", toy.dense("y", shares, 4))
    report = quantize(model, x, report=True)
    assert [layer["name"] for layer in report["float_layers"]] == ["masked", "shares"]
    assert error(model, tmp_path / "int8.tflite", x) < 0.01
    assert all(layer["snr_db"] > 25 for layer in compare(model, tmp_path / "int8.tflite", x)["layers"])
