"""Reading both forms of a model, and cutting."""

import json
import random

import numpy as np
import pytest
from models.toy import CNN_LAYERS, Toy, cnn, normal, stock, tflite
from models.verbs import cut, inspect, quantize, run

from ensue.errors import Mistake

BIASLESS = """
// As flatc writes it, and people edit it.
{
  version: 3, description: "not // a comment, ]",
  operator_codes: [{builtin_code: CONV_2D,},],
  subgraphs: [{
    tensors: [
      {shape: [1, 2, 2, 1], name: "in"},
      {shape: [1, 1, 1, 1], buffer: 1},  /* 2.0 */
      {shape: [1, 2, 2, 1], type: "FLOAT32", name: "out", quantization: {}},
    ],
    inputs: [0], outputs: [2],
    operators: [{
      inputs: INPUTS, outputs: [2],
      builtin_options: {stride_w: 1, stride_h: 1, fused_activation_function: "RELU"},
      builtin_options_type: "Conv2DOptions",
    }],
  }],
  buffers: [{}, {data: [0, 0, 0, 64]}],
}
"""


def test_inspect_lists_ends_layers_grids_and_sizes(tmp_path):
    model = cnn(tmp_path / "m.tflite")
    found = inspect(model)
    assert [(end["name"], end["shape"]) for end in found["inputs"]] == [("image", [1, 8, 8, 3])]
    assert [layer["name"] for layer in found["layers"]] == CNN_LAYERS
    assert (found["layers"][0]["op"], found["layers"][0]["weight_bytes"]) == ("CONV_2D", 4 * (16 * 27 + 16))

    small = json.loads(json.dumps(inspect(quantize(model, normal(4, 8, 8, 3)))))
    assert len(small["tensors"][small["layers"][1]["inputs"][1]]["quantization"]["scale"]) == 16
    assert small["weight_bytes"] < 0.3 * found["weight_bytes"]


@pytest.mark.parametrize("inputs", ["[0, 1]", "[0, 1, -1]"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_json_form_works_with_an_omitted_bias(tmp_path, inputs, encoding):
    model, x = tmp_path / "m.json", normal(6, 2, 2, 1)
    model.write_text(BIASLESS.replace("INPUTS", inputs), encoding=encoding)
    assert inspect(model)["description"] == "not // a comment, ]"
    assert inspect(model)["layers"][0]["inputs"][2:] in ([], [None])
    for result in (run(model, x), *stock(cut(model, "m.tflite"), x), *stock(quantize(model, x), x)):
        np.testing.assert_allclose(result, np.maximum(2 * x, 0), atol=0.03)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "empty"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "no TFL3 mark"),
        (b'{"name": "a package"}', "no field 'name'"),
        (b"{}", "no subgraphs"),
        (b'{\n/* a\n */ "version": }', "line 3"),
        (b'{"subgraphs": ' + b"[" * 100_000, "nested"),
        (BIASLESS.replace("INPUTS", "[0, 7]").encode(), "tensor that is not there"),
        (BIASLESS.replace("INPUTS", "[0, 1]").replace("0, 0, 0, 64", "64").encode(), "1 bytes where its shape needs 4"),
        (BIASLESS.replace("INPUTS", "[0, 1]").replace("CONV_2D", "CONV2D").encode(), "Did you mean CONV_2D"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named_with_its_fault(tmp_path, content, cause):
    (tmp_path / "m.tflite").write_bytes(content)
    with pytest.raises(Mistake, match=f"m.tflite.*{cause}"):
        inspect(tmp_path / "m.tflite")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = cnn(tmp_path / "m.tflite").read_bytes()
    for length in (*range(8, len(whole) - 4, 997), len(whole) - 4):
        (tmp_path / "cut.tflite").write_bytes(whole[:length])
        with pytest.raises(Mistake, match="cut short"):
            inspect(tmp_path / "cut.tflite")


def test_damage_gives_a_message_or_a_summary(tmp_path):
    toy, pick, refused = Toy(), random.Random(0), 0
    whole = quantize(
        toy.save(tmp_path / "m.tflite", toy.dense("y", toy.input("x", [1, 2]), 2)), normal(4, 2)
    ).read_bytes()
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[pick.randrange(len(whole))] = pick.randrange(256)
        (tmp_path / "m.tflite").write_bytes(damaged)
        try:
            json.dumps(inspect(tmp_path / "m.tflite"), allow_nan=False)
        except Mistake:
            refused += 1
    assert 0 < refused < 300


def test_head_and_tail_equal_the_whole_across_two_branches(tmp_path):
    model, x = cnn(tmp_path / "m.tflite"), normal(3, 8, 8, 3)
    head = cut(model, "head.tflite", outputs=["left", "right"])
    tail = cut(model, "tail.tflite", inputs=["left", "right"])
    np.testing.assert_array_equal(stock(tail, *stock(head, x)), stock(model, x))
    np.testing.assert_array_equal(run(tail, run(head, x)), run(model, x))
    assert head.stat().st_size + tail.stat().st_size < 1.03 * model.stat().st_size


@pytest.mark.parametrize(
    "inputs, outputs, message",
    [
        (["left"], [], "also needs right"),
        (["pool"], ["stem"], "stem does not depend on pool"),
        (["stem"], ["stem"], "No layer"),
        ([], ["logit5"], "no tensor 'logit5'. Did you mean logits"),
    ],
)
def test_a_cut_that_cannot_be_says_why(tmp_path, inputs, outputs, message):
    with pytest.raises(Mistake, match=message):
        cut(cnn(tmp_path / "m.tflite"), "part.tflite", inputs, outputs)


def test_tensors_without_a_name_of_their_own_can_be_chosen(tmp_path):
    toy = Toy()
    first = toy.dense("same", toy.input(None, [1, 4]), 3)
    model = toy.save(tmp_path / "m.tflite", toy.dense("same", first, 2))
    for name in (str(first), inspect(model)["layers"][0]["name"]):
        assert run(cut(model, "head.tflite", outputs=[name]), normal(5, 4)).shape == (5, 3)
    assert run(quantize(model, normal(5, 4)), normal(5, 4)).shape == (5, 2)


def test_a_custom_op_is_named_and_can_be_cut_off(tmp_path):
    toy = Toy()
    model = toy.save(
        tmp_path / "m.tflite", toy.op("CUSTOM", "z", [toy.dense("y", toy.input("x", [1, 4]), 3)], custom="Magic")
    )
    assert inspect(model)["layers"][1]["op"] == "CUSTOM:Magic"
    with pytest.raises(Mistake, match="layer z uses the unsupported custom op Magic"):
        quantize(model, normal(2, 4))
    assert run(cut(model, "head.tflite", outputs=["y"]), normal(2, 4)).shape == (2, 3)


def test_a_branch_keeps_its_subgraphs_when_cut_and_stays_float_when_quantized(tmp_path):
    toy, x = Toy(), normal(12, 4)
    hidden = toy.dense("hidden", toy.input("x", [1, 4]), 4)
    chosen = toy.op("IF", "chosen", [toy.constant([False], "bool"), hidden], tflite.IfOptionsT(3, 2), [1, 4])
    result = toy.dense("y", chosen, 2)
    for _ in range(3):
        toy.subgraph()
        toy.graph.outputs = [toy.dense("y", toy.input("x", [1, 4]), 4)]
    model = toy.save(tmp_path / "m.tflite", result)

    head, tail = cut(model, "head.tflite", outputs=["hidden"]), cut(model, "tail.tflite", inputs=["hidden"])

    assert [len(inspect(part)["subgraphs"]) for part in (head, tail)] == [0, 2]
    np.testing.assert_array_equal(run(tail, run(head, x)), run(model, x))
    np.testing.assert_allclose(run(quantize(model, x), x), run(model, x), atol=0.1)
