"""Reading, running and cutting ONNX models."""

import json
import random

import numpy as np
import onnx
import pytest
from models.toy import cnn as tflite_cnn
from models.toy import normal, relative_error
from models.toy_onnx import CNN_LAYERS, Net, attention, cnn, edited, stock, stock_quantized, tokens
from models.verbs import compare, cut, inspect, quantize, run
from onnx import helper

from ensue.errors import Mistake

IMAGES = normal(6, 3, 8, 8)
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


def test_inspect_shows_free_axes_and_a_quantized_op_as_one_layer(tmp_path):
    model = cnn(tmp_path / "m.onnx")
    found = json.loads(json.dumps(inspect(model)))
    assert [(end["name"], end["shape_signature"]) for end in found["inputs"]] == [("image", [-1, 3, 8, 8])]
    assert [layer["name"] for layer in found["layers"]] == CNN_LAYERS
    assert found["layers"][0]["weight_bytes"] == 4 * (16 * 27 + 16)

    small = json.loads(json.dumps(inspect(quantize(model, IMAGES))))
    assert [layer["op"] for layer in small["layers"]][:3] == ["QuantizeLinear", "Conv", "Conv"]
    assert len(small["tensors"][small["layers"][1]["inputs"][1]]["quantization"]["scale"]) == 16


def test_every_verb_reads_external_weights_and_writes_one_file(tmp_path):
    model = cnn(tmp_path / "m.onnx", **EXTERNAL)
    (expected,) = stock(model, image=IMAGES)
    assert inspect(model)["bytes"] == model.stat().st_size + (tmp_path / "weights.bin").stat().st_size
    np.testing.assert_array_equal(run(model, IMAGES), expected)
    whole, rough = cut(model, "whole.onnx"), quantize(model, IMAGES)
    assert len(compare(model, rough, IMAGES, "int-per-layer")["layers"]) == 7

    (tmp_path / "weights.bin").unlink()

    np.testing.assert_array_equal(stock(whole, image=IMAGES)[0], expected)
    assert relative_error(expected, stock(rough, image=IMAGES)[0]) < 0.02


def test_a_missing_cut_or_distant_weights_file_is_named(tmp_path):
    model, weights = cnn(tmp_path / "m.onnx", **EXTERNAL), tmp_path / "weights.bin"
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(Mistake, match="weights.bin, which holds the weights of .* is cut short"):
        inspect(model)
    weights.unlink()
    with pytest.raises(Mistake, match="keeps its weights in .*weights.bin, which cannot be read"):
        run(model, IMAGES)
    model.write_bytes(model.read_bytes().replace(b"weights.bin", b"../ghts.bin"))
    with pytest.raises(Mistake, match="not inside its folder"):
        inspect(model)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "empty"),
        (b"<!doctype html><title>Not found</title>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
    ],
)
def test_a_foreign_file_is_named_with_its_fault(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(Mistake, match=f"m.onnx.*{cause}"):
        inspect(tmp_path / "m.onnx")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = cnn(tmp_path / "m.onnx").read_bytes()
    for length in range(2, len(whole) - 40, 997):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(Mistake, match="cut short"):
            inspect(tmp_path / "cut.onnx")


def test_damage_gives_a_message_or_a_summary(tmp_path):
    net, pick, refused = Net(), random.Random(0), 0
    model = net.save(tmp_path / "m.onnx", net.gemm("y", net.input("x", [1, 2]), 2, 2))
    whole = quantize(model, normal(4, 2)).read_bytes()
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[pick.randrange(len(whole))] = pick.randrange(256)
        model.write_bytes(damaged)
        try:
            json.dumps(inspect(model), allow_nan=False)
        except Mistake:
            refused += 1
    assert 0 < refused < 300


def test_the_content_decides_the_format_and_formats_do_not_mix(tmp_path):
    model, other = cnn(tmp_path / "model.bin"), tflite_cnn(tmp_path / "named.onnx")
    assert [inspect(one)["layers"][0]["op"] for one in (model, other)] == ["Conv", "CONV_2D"]
    with pytest.raises(Mistake, match="onnx and tflite files"):
        compare(model, other, IMAGES)
    with pytest.raises(Mistake, match="no xnnpack kernels"):
        run(model, IMAGES, kernels="xnnpack")


@pytest.mark.parametrize("domain", ["", "com.example"])
def test_an_unknown_op_is_named_and_can_be_cut_off(tmp_path, domain):
    net = Net()
    hidden = net.gemm("y", net.input("x", [1, 4]), 4, 3)
    model = net.save(tmp_path / "m.onnx", net.op("Magic", "z", hidden, domain=domain))
    assert inspect(model)["layers"][1]["op"] == "Magic"
    for verb in (run, quantize):
        with pytest.raises(Mistake, match="layer z uses the unknown op Magic"):
            verb(model, normal(2, 4))
    assert run(cut(model, "head.onnx", outputs=["y"]), normal(2, 4)).shape == (2, 3)


@pytest.mark.parametrize("form", [None, "qdq", "operators", "dynamic"])
def test_head_and_tail_equal_the_whole_across_two_branches(tmp_path, form):
    model = cnn(tmp_path / "m.onnx")
    model = stock_quantized(model, form, image=IMAGES) if form else model
    middle = ["left_quantized", "right_quantized"] if form == "operators" else ["left", "right"]
    head, tail = cut(model, "head.onnx", outputs=middle), cut(model, "tail.onnx", inputs=middle)
    onnx.checker.check_model(head)
    np.testing.assert_allclose(run(tail, run(head, IMAGES)), stock(model, image=IMAGES)[0], atol=0.06 if form else 1e-5)
    with pytest.raises(Mistake, match="also needs right"):
        cut(model, "part.onnx", inputs=middle[:1])


def test_a_cut_names_the_shape_that_bypasses_it(tmp_path):
    with pytest.raises(Mistake, match="also needs shape"):
        cut(attention(tmp_path / "m.onnx"), "tail.onnx", inputs=["mixed"])


def test_samples_of_different_lengths_come_from_a_folder(tmp_path):
    model = attention(tmp_path / "m.onnx")
    (folder := tmp_path / "samples").mkdir()
    for number in range(24):
        np.savez(folder / f"{number}.npz", **tokens(1, 4 + number % 5, number))
    report = quantize(model, folder, max_error=0.05, report=True)
    assert report["bound"]["met"] and report["error"] > 0
    assert compare(model, tmp_path / "int8.onnx", folder)["layers"][-1]["snr_db"] > 20
    with pytest.raises(Mistake, match=r"y has shape \(4, 32\) for one sample and \(5, 32\)"):
        run(model, folder)


def test_old_habits_of_exporters_change_nothing(tmp_path):
    """Weights among the inputs, weights in Constant nodes or behind other ops, and nodes out of order."""

    def age(graph):
        first, second = graph.initializer[0], graph.initializer[2]
        graph.input.append(helper.make_tensor_value_info(first.name, first.data_type, first.dims))
        graph.node.append(helper.make_node("Identity", ["stored"], [second.name]))
        graph.node.append(helper.make_node("Constant", [], ["stored"], value=second))
        graph.initializer.remove(second)

    model = cnn(tmp_path / "m.onnx", opset=9)
    old = edited(model, age)
    np.testing.assert_array_equal(run(old, IMAGES), run(model, IMAGES))
    np.testing.assert_array_equal(run(quantize(old, IMAGES), IMAGES), run(quantize(model, IMAGES), IMAGES))


@pytest.mark.parametrize("recipe", ["int8", "dynamic", "weight-only"])
def test_a_branch_keeps_what_it_reads_from_outside(tmp_path, recipe):
    net, x = Net(), normal(12, 4)
    hidden, weights = net.gemm("hidden", net.input("x", [1, 4]), 4, 4), net.constant(net.weights(4, 4))

    def body(name, op, *inputs):
        output = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 4])
        return helper.make_graph([helper.make_node(op, inputs, [name])], name, [], [output])

    branches = {"then_branch": body("a", "MatMul", hidden, weights), "else_branch": body("b", "Neg", hidden)}
    chosen = net.op("If", "chosen", net.constant(True, "bool"), **branches)
    model = net.save(tmp_path / "m.onnx", net.op("MatMul", "y", chosen, weights))

    head, tail = cut(model, "head.onnx", outputs=["hidden"]), cut(model, "tail.onnx", inputs=["hidden"])

    np.testing.assert_allclose(run(tail, run(head, x)), stock(model, x=x)[0], atol=1e-6)
    rough = quantize(model, x, recipe=recipe)
    assert relative_error(run(model, x), stock(rough, x=x)[0]) < 0.01
    assert not compare(model, rough, x, "int-per-layer")["unmatched"]
