"""Quantizing and comparing ONNX models. The stock runtime is the judge."""

import random

import numpy as np
import onnx
import pytest
from models.toy import normal, relative_error
from models.toy_onnx import CNN_LAYERS, Net, attention, cnn, edited, stock, stock_quantized, tokens
from models.verbs import compare, inspect, quantize, run
from onnx import numpy_helper
from onnxruntime import GraphOptimizationLevel
from onnxruntime.quantization import quant_pre_process

from ensue.errors import Mistake

MODES = ("whole-model", "int-per-layer", "float-per-layer")
IMAGES = normal(24, 3, 8, 8)


def error(model, quantized, **inputs):
    pairs = zip(stock(model, **inputs), stock(quantized, **inputs), strict=True)
    return max(relative_error(exact, rough) for exact, rough in pairs)


@pytest.mark.parametrize(
    "recipe, worst, share",
    [
        ("int8", 0.01, 0.45),
        ("int16", 1e-3, 0.45),
        ("dynamic", 0.01, 0.45),
        ("weight-only", 1e-3, 0.45),
        ("int4", 0.5, 0.3),
    ],
)
def test_each_recipe_is_small_close_and_can_be_compared_and_searched(tmp_path, recipe, worst, share):
    model, rough = cnn(tmp_path / "m.onnx"), tmp_path / "int8.onnx"
    report = quantize(model, IMAGES, recipe=recipe, report=True)
    onnx.checker.check_model(rough)
    assert 0 < report["error"] < worst and report["error"] == pytest.approx(error(model, rough, image=IMAGES), rel=1e-3)
    assert rough.stat().st_size < share * model.stat().st_size
    assert [(one.key, one.value) for one in onnx.load(rough).metadata_props] == [("labels", "cat, dog")]
    for mode in MODES:
        layers = {layer["name"]: layer for layer in compare(model, rough, IMAGES[:2], mode)["layers"]}
        assert layers.keys() >= set(CNN_LAYERS[1:]) and all(12 < layers[n]["snr_db"] < 80 for n in ("left", "logits"))
    with pytest.raises(Mistake, match="already quantized"):
        quantize(rough, IMAGES, "twice.onnx", recipe=recipe)
    assert quantize(model, IMAGES, recipe=recipe, max_error=0, report=True)["error"] < report["error"]


def test_the_file_is_the_same_whatever_the_order_of_the_samples(tmp_path):
    model = cnn(tmp_path / "m.onnx")
    assert quantize(model, IMAGES).read_bytes() == quantize(model, IMAGES[::-1], "again.onnx").read_bytes()


def test_integer_only_has_int8_ends_or_names_the_op(tmp_path):
    net = Net(opset=18)
    features = net.conv("features", net.input("image", [1, 3, 8, 8]), 3, 8)
    mean = net.op("ReduceMean", "mean", features, net.constant([-1, -2], "int64"))
    logits = net.gemm("logits", net.op("Flatten", "flat", mean), 8, 4)
    model = net.save(tmp_path / "m.onnx", logits)
    rough = quantize(model, IMAGES, recipe="integer-only", io="int8")
    found = inspect(rough)
    assert [(end["name"], end["dtype"]) for end in found["inputs"] + found["outputs"]] == [
        ("image", "int8"),
        ("logits", "int8"),
    ]
    assert {found["tensors"][layer["outputs"][0]]["dtype"] for layer in found["layers"]} == {"int8"}
    np.testing.assert_allclose(run(rough, IMAGES), run(model, IMAGES), atol=0.03)
    with pytest.raises(Mistake, match="Erf in layer bent has no integer form"):
        quantize(net.save(model, net.op("Erf", "bent", logits)), IMAGES, recipe="integer-only", io="int8")


def test_a_layer_kept_in_float_between_quantized_ones_keeps_its_float_weights_in_the_runtime(tmp_path):
    net = Net()
    weights = net.weights(8, 8, 3, 3)
    weights[0, 0, 0, 0] = 500  # One scale for all the weights would lose the others. It reads a channel of zeros.
    first = net.weights(8, 3, 3, 3)
    first[0] = 0
    x = net.op("Conv", "a", net.input("image", [1, 3, 8, 8]), net.constant(first), pads=[1] * 4)
    x = net.op("Conv", "kept", x, net.constant(weights), pads=[1] * 4)
    model = net.save(tmp_path / "m.onnx", net.conv("c", x, 8, 8))
    rough = quantize(model, IMAGES, keep_float=["kept"])
    (plain,) = stock(rough, GraphOptimizationLevel.ORT_DISABLE_ALL, image=IMAGES)
    assert relative_error(plain, stock(rough, image=IMAGES)[0]) < 1e-4 and error(model, rough, image=IMAGES) < 0.01


def test_a_fused_layer_is_kept_in_float_by_the_name_that_compare_gives_it(tmp_path):
    model = cnn(tmp_path / "m.onnx")
    first = compare(model, quantize(model, IMAGES), IMAGES[:2])["layers"][0]
    assert (first["name"], first["op"]) == ("active", "Conv+Relu")
    kept = quantize(model, IMAGES, keep_float=["active"], report=True)["float_layers"]
    assert [layer["name"] for layer in kept] == ["stem", "active"]


def test_a_float_result_is_not_rounded_for_the_sake_of_another_reader(tmp_path):
    net, x = Net(), normal(20, 8)
    kept = net.gemm("kept", net.input("x", [1, 8]), 8, 8)
    model = net.save(tmp_path / "m.onnx", kept, net.op("Sin", "wave", kept), net.gemm("rounded", kept, 8, 8))
    exact, rough = stock(model, x=x), stock(quantize(model, x, keep_float=["kept"]), x=x)
    assert [np.array_equal(a, b) for a, b in zip(exact, rough, strict=True)] == [True, True, False]


def test_an_attention_mask_stays_in_float(tmp_path):
    model, data = attention(tmp_path / "m.onnx"), tokens(40, 8)
    report = quantize(model, data, report=True)
    reasons = {layer["name"]: layer["reason"] for layer in report["float_layers"]}
    assert [reasons[name] for name in ("penalty", "masked", "shares")] == ["range"] * 3
    assert error(model, tmp_path / "int8.onnx", **tokens(40, 11, seed=1)) < 0.02

    # The stock quantizer rounds the scores away beside the mask, and that is where the comparison points.
    for mode in MODES[1:]:
        layers = compare(model, stock_quantized(model, "qdq", **data), data, mode)["layers"]
        assert min(layers, key=lambda layer: layer["rank"])["name"] == "masked"
        assert "shape" not in [layer["name"] for layer in layers]


@pytest.mark.parametrize("form", ["qdq", "pairs on weights", "operators", "dynamic"])
def test_a_model_from_another_tool_is_paired_whatever_its_names(tmp_path, form):
    def anonymize(graph):
        names = {"": ""}
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = names.setdefault(value.name, f"t{len(names)}")
        for node in graph.node:
            node.input[:] = [names.setdefault(name, f"t{len(names)}") for name in node.input]
            node.output[:] = [names.setdefault(name, f"t{len(names)}") for name in node.output]

    model = cnn(tmp_path / "m.onnx")
    rough = stock_quantized(model, form, image=IMAGES)
    for mode in MODES:
        known, foreign = (compare(model, one, IMAGES[:4], mode) for one in (rough, edited(rough, anonymize)))
        assert not known["unmatched"] and all((one["snr_db"] or 99) > 25 for one in known["layers"])
        assert [one["mse"] for one in foreign["layers"]] == [one["mse"] for one in known["layers"]]
    last = compare(model, rough, IMAGES)["layers"][-1]
    exact, rounded = stock(model, image=IMAGES)[0], stock(rough, image=IMAGES)[0]
    assert last["mse"] == pytest.approx(np.mean((exact - rounded) ** 2), rel=0.1)


@pytest.mark.parametrize("form", ["qdq", "operators"])
def test_a_normalization_that_another_tool_folded_is_measured_with_its_convolution(tmp_path, form):
    net = Net()
    x = net.conv("c", net.input("image", [1, 3, 8, 8]), 3, 8)
    x = net.op("BatchNormalization", "n", x, *(net.constant(0.5 + net.random.random(8)) for _ in range(4)))
    model = net.save(tmp_path / "m.onnx", net.conv("y", net.op("Relu", "r", x), 8, 8))
    quant_pre_process(model, tmp_path / "folded.onnx", skip_symbolic_shape=True)
    found = compare(model, stock_quantized(tmp_path / "folded.onnx", form, image=IMAGES), IMAGES, "int-per-layer")
    assert [layer["op"] for layer in found["layers"]] == ["Conv+BatchNormalization+Relu", "Conv"]
    assert not found["unmatched"] and all(layer["snr_db"] > 30 for layer in found["layers"])


@pytest.mark.parametrize("form", [None, "qdq", "operators"])
@pytest.mark.parametrize("factor", [1 / 8, 16])
def test_the_layer_with_a_spoiled_scale_ranks_first(tmp_path, form, factor):
    model = cnn(tmp_path / "m.onnx")
    rough = stock_quantized(model, form, image=IMAGES) if form else quantize(model, IMAGES)
    layers = {"active": "active", "left": "left", "right": "right", "join": "join", "logits": "logits", "c2": "left"}
    if form == "operators":
        layers["stem"] = layers.pop("active")
    for tensor, name in layers.items():

        def spoil(graph, tensor=tensor):
            (scale,) = [one for one in graph.initializer if one.name == f"{tensor}_scale"]
            scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(factor), scale.name))

        for mode in MODES[1:]:
            found = compare(model, edited(rough, spoil), IMAGES[:4], mode)["layers"]
            assert [layer["name"] for layer in found if layer["rank"] == 1] == [name]


def test_a_layer_with_outliers_is_blamed_and_left_in_float(tmp_path):
    net, x = Net(), normal(200, 16)
    weights = [net.weights(16, 16) for _ in range(6)]
    weights[2][:, 0] *= 500
    weights[3][0] = 0
    result = net.input("x", ["batch", 16])
    for number, values in enumerate(weights):
        result = net.dense(f"d{number}", result, values)
    model = net.save(tmp_path / "m.onnx", result)

    first = min(compare(model, quantize(model, x), x, "float-per-layer")["layers"], key=lambda layer: layer["rank"])
    report = quantize(model, x, max_error=0.05, report=True)

    assert (first["name"], first["note"]) == ("d2", "its grid is too coarse for d3, which reads it")
    assert [layer["name"] for layer in report["float_layers"]] == ["d2", "d3"]
    assert error(model, tmp_path / "int8.onnx", x=normal(200, 16, seed=7)) < 0.05


def tangle(path, seed):
    """A graph with branches, shared weights and outputs that are read again, which is where quantizers break."""
    pick, net = random.Random(seed), Net(seed=seed)
    inputs = [net.input(f"in{number}", ["batch", 8]) for number in range(pick.randint(1, 2))]
    shared, row = net.constant(net.weights(8, 8)), net.constant(net.weights(1, 8))
    made = [net.gemm(f"first{number}", x, 8, 8) for number, x in enumerate(inputs)]

    def join_and_slice(name, a, b):
        limits = (net.constant([value], "int64") for value in (4, 12, 1))
        return net.op("Slice", name, net.op("Concat", name + "c", a, b, axis=1), *limits)

    kinds = [
        lambda name, a, b: net.gemm(name, a, 8, 8),
        lambda name, a, b: net.op("Gemm", name, a, shared, row, alpha=0.5),
        lambda name, a, b: net.op("Gemm", name, a, shared, transB=1),
        lambda name, a, b: net.op("MatMul", name, a, shared),
        lambda name, a, b: net.op("MatMul", name, a, net.op("Transpose", name + "w", shared)),
        lambda name, a, b: net.op(pick.choice(["Add", "Mul", "Max"]), name, a, pick.choice([b, row])),
        lambda name, a, b: net.op(pick.choice(["Relu", "Sigmoid", "Tanh", "LeakyRelu", "Softmax", "Flatten"]), name, a),
        lambda name, a, b: net.op("Relu", name, a),
        lambda name, a, b: net.op("Clip", name, a, net.constant(pick.choice([-0.5, 0, 0.1])), net.constant(1)),
        lambda name, a, b: net.op("Reshape", name, a, net.op("Shape", name + "s", b)),
        join_and_slice,
    ]
    for number in range(pick.randint(2, 9)):
        made.append(pick.choice(kinds)(f"t{number}", pick.choice(made[-3:]), pick.choice(made + inputs)))
    read = {name for node in net.nodes if node.op_type != "Shape" for name in node.input}
    return net.save(path, *sorted({made[-1], pick.choice(made)} | set(made) - read)), made, pick


@pytest.mark.parametrize("seed", range(30))
def test_any_graph_quantizes_and_compares(tmp_path, seed):
    model, names, pick = tangle(tmp_path / "float.onnx", seed)
    before = inspect(model)
    data = {end["name"]: normal(24, 8, seed=end["index"]) for end in before["inputs"]}
    kept = pick.sample(names[1:], pick.randint(0, len(names) // 2))
    exact = stock(model, **data)
    for choices in ({}, {"io": "int8"}, {"recipe": pick.choice(["int16", "dynamic", "weight-only"])}):
        rough = quantize(model, data, keep_float=kept, **choices)
        onnx.checker.check_model(rough)
        for side in ("inputs", "outputs"):
            assert [(end["name"], end["dtype"]) for end in inspect(rough)[side]] == [
                (end["name"], choices.get("io", "float32")) for end in before[side]
            ]
        outputs = run(rough, data)
        for expected, values in zip(exact, outputs.values() if len(exact) > 1 else [outputs], strict=True):
            assert np.abs(expected - values).max() < 0.1 * max(np.abs(expected).max(), 1)
        found = compare(model, rough, {name: rows[:4] for name, rows in data.items()}, pick.choice(MODES))
        for layer in found["layers"]:
            assert layer["quantized_name"].startswith(layer["name"]) and layer["mse"] < 0.01
