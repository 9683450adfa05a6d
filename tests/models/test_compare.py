import json

import numpy as np
import pytest
from models.toy import CNN_LAYERS, RELU, Toy, cnn, mlp, normal, tflite
from models.verbs import compare, cut, inspect, quantize, run

from ensue.errors import Mistake
from ensue.report.model_chart import chart

MODES = ("whole-model", "int-per-layer", "float-per-layer")
IMAGES = normal(12, 8, 8, 3)


def rewritten(model, change):
    toy = Toy()
    toy.flat = tflite.ModelT.InitFromPackedBuf(model.read_bytes())
    change(toy.flat.subgraphs[0])
    return toy.save(model.with_name("changed.tflite"), *toy.flat.subgraphs[0].outputs)


@pytest.fixture
def pair(tmp_path):
    model = cnn(tmp_path / "float.tflite")
    return model, quantize(model, IMAGES, io="int8")


def test_the_three_modes_follow_their_definitions(pair):
    (f, F), (q, Q) = (
        (run(cut(model, "head.tflite", outputs=["stem"]), IMAGES), cut(model, f"{model.stem}.one", ["stem"], ["left"]))
        for model in pair
    )
    for mode, (exact, rough) in zip(MODES, [(f, q), (q, q), (f, f)], strict=True):
        layers = compare(*pair, IMAGES, mode)["layers"]
        assert [layer["name"] for layer in layers] == CNN_LAYERS
        mse = np.mean((run(F, exact) - run(Q, rough)) ** 2)
        assert layers[1]["mse"] == pytest.approx(mse, rel=1e-3)
        assert layers[1]["rmse_over_step"] == pytest.approx(
            mse**0.5 / inspect(Q)["outputs"][0]["quantization"]["scale"][0], rel=1e-3
        )
        assert layers[1]["snr_db"] == pytest.approx(10 * np.log10(np.mean(run(F, exact) ** 2) / mse), rel=1e-3)


def test_saturation_counts_what_the_range_cannot_hold_not_the_zeros_of_a_relu(pair):
    assert compare(*pair, IMAGES)["layers"][0]["saturation"] == 0
    assert 0.05 < compare(*pair, IMAGES * 5)["layers"][0]["saturation"] < 0.5


@pytest.mark.parametrize("names", [lambda name: None, {b"left": b"right", b"right": b"left"}.get])
def test_layers_are_matched_whatever_their_names_and_order(pair, names):
    def disguise(graph):
        graph.operators[1:3] = graph.operators[2:0:-1]
        for tensor in graph.tensors:
            tensor.name = names(tensor.name)

    for mode in MODES:
        known, foreign = (compare(pair[0], rough, IMAGES, mode) for rough in (pair[1], rewritten(pair[1], disguise)))
        assert [layer["mse"] for layer in foreign["layers"]] == [layer["mse"] for layer in known["layers"]]


def test_layers_are_matched_around_those_that_a_converter_fused_or_dropped(tmp_path):
    def build(name, fused):
        toy = Toy()
        x = toy.dense(f"{name}1", toy.input("x", [1, 16]), 16, RELU if fused else 0)
        x = x if fused else toy.op("RELU", "relu", [x])
        x = toy.dense(f"{name}2", x if fused else toy.reshape("idle", x, [1, 16]), 16)
        return toy.save(tmp_path / f"{name}.tflite", toy.dense(f"{name}3", x, 4))

    x = normal(20, 16)
    for mode in MODES:
        found = compare(build("a", False), quantize(build("b", True), x), x, mode)
        assert [(one["name"], one["quantized_name"]) for one in found["layers"]] == [
            ("relu", "b1"),
            ("a2", "b2"),
            ("a3", "b3_int8"),
        ]
        assert found["unmatched"] == ["idle"] and all(layer["snr_db"] > 30 for layer in found["layers"])


@pytest.mark.parametrize("factor", [1 / 8, 16])
@pytest.mark.parametrize("name, weights", [(n, False) for n in CNN_LAYERS] + [("left", True), ("logits", True)])
def test_the_layer_with_a_spoiled_scale_ranks_first(pair, name, weights, factor):
    def spoil(graph):
        op = graph.operators[CNN_LAYERS.index(name)]
        grid = graph.tensors[op.inputs[1] if weights else op.outputs[0]].quantization
        grid.scale = grid.scale * np.float32(factor)

    for mode in MODES[1:]:
        layers = compare(pair[0], rewritten(pair[1], spoil), IMAGES[:4], mode)["layers"]
        assert [layer["name"] for layer in layers if layer["rank"] == 1] == [name]


def test_a_dump_holds_both_sides_of_each_layer(pair, tmp_path):
    def rename(graph):
        graph.tensors[graph.operators[0].outputs[0]].name = "../up"

    (folder := tmp_path / "dump").mkdir()
    layers = compare(rewritten(pair[0], rename), pair[1], IMAGES, dump=folder)["layers"]
    assert len(list(folder.iterdir())) == 14
    for layer in layers:
        exact, rough = (np.load(folder / name) for name in layer["files"])
        assert len(exact) == 12 and np.mean((exact - rough) ** 2) == pytest.approx(layer["mse"], rel=1e-4)


def test_strangers_and_swapped_models_are_refused(pair, tmp_path):
    with pytest.raises(Mistake, match=r"not a form of.*\(1, 8, 8, 3\) and \(1, 16\)"):
        compare(pair[0], mlp(tmp_path / "other.tflite"), IMAGES)
    with pytest.raises(Mistake, match="float model first"):
        compare(*reversed(pair), IMAGES)


def test_equal_models_give_valid_json_and_a_chart(pair):
    found = json.loads(json.dumps(compare(pair[0], pair[0], IMAGES), allow_nan=False))
    assert {layer["mse"] for layer in found["layers"]} == {0}
    assert 'class="bar"' not in chart(found, "same")


def test_the_chart_keeps_names_as_text(pair):
    found = compare(*pair, IMAGES)
    found["layers"][0]["name"] = found["layers"][0]["op"] = "<script>alert(1)</script>"
    html = chart(found, "<script>")
    assert "<script" not in html and "&lt;script&gt;alert" in html
    assert html.count('class="bar"') >= 3 * len(CNN_LAYERS)
