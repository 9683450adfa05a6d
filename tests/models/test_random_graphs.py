"""Random graphs with branches, shared weights and outputs that are read again, which is where quantizers break."""

import random

import numpy as np
import pytest
from models.toy import RELU, Toy, error, normal, stock, tflite
from models.verbs import compare, cut, inspect, quantize, types


def tangle(path, seed):
    pick, toy = random.Random(seed), Toy(seed)
    inputs = [toy.input(f"in{number}", [1, 8]) for number in range(pick.randint(1, 2))]
    shared, row = toy.constant(toy.weights(8, 8)), toy.constant(toy.weights(1, 8))
    made = [toy.dense(f"first{number}", x, 8) for number, x in enumerate(inputs)]

    def split_and_join(name, a, b):
        both = toy.op("CONCATENATION", name + "c", [a, b], tflite.ConcatenationOptionsT(1), [1, 16])
        halves = [toy.tensor(name + side, [1, 8]) for side in "lr"]
        toy.apply("SPLIT", [toy.constant(1, "int32"), both], halves, tflite.SplitOptionsT(2))
        return toy.op("SUB", name, halves, tflite.SubOptionsT()) if a != b else halves[0]

    kinds = [
        lambda name, a, b: toy.dense(name, a, 8, pick.choice([0, RELU])),
        lambda name, a, b: toy.dense(name, a, 8, weights=shared),
        lambda name, a, b: toy.op("FULLY_CONNECTED", name, [a, shared, -1], tflite.FullyConnectedOptionsT()),
        lambda name, a, b: toy.op("BATCH_MATMUL", name, [a, shared], tflite.BatchMatMulOptionsT()),
        lambda name, a, b: toy.add(name, a, b),
        lambda name, a, b: toy.add(name, a, row),
        lambda name, a, b: toy.op("MUL", name, [a, row], tflite.MulOptionsT()),
        lambda name, a, b: toy.op("MAXIMUM", name, [a, b]),
        lambda name, a, b: toy.op(pick.choice(["TANH", "LOGISTIC", "RELU", "NEG", "SIN"]), name, [a]),
        lambda name, a, b: toy.reshape(name, a, [1, 8]),
        split_and_join,
    ]
    for number in range(pick.randint(2, 9)):
        made.append(pick.choice(kinds)(f"t{number}", pick.choice(made[-3:]), pick.choice(made + inputs)))
    outputs = {made[-1], pick.choice(made)} | {i for i in made if not any(i in op.inputs for op in toy.graph.operators)}
    return toy.save(path, *sorted(outputs, reverse=True)), pick


@pytest.mark.parametrize("seed", range(30))
def test_any_graph_quantizes_compares_and_cuts(tmp_path, seed):
    model, pick = tangle(tmp_path / "float.tflite", seed)
    before = inspect(model)
    data = {end["name"]: normal(24, 8, seed=end["index"]) for end in before["inputs"]}
    names = [layer["name"] for layer in before["layers"]]
    kept = pick.sample(names[1:], pick.randint(0, len(names) // 2))

    rough = quantize(model, data, keep_float=kept)

    for side in ("inputs", "outputs"):
        assert [(end["name"], end["dtype"]) for end in inspect(rough)[side]] == [
            (end["name"], "float32") for end in before[side]
        ]
    assert error(model, rough, *data.values()) < 0.05
    integers = quantize(model, data, "ends.tflite", keep_float=kept, io="int8")
    assert {end["dtype"] for side in ("inputs", "outputs") for end in inspect(integers)[side]} == {"int8"}
    for mode in ("whole-model", "int-per-layer", "float-per-layer"):
        found = compare(model, pick.choice([rough, integers]), data, mode)
        assert not found["unmatched"]
        assert all(layer["quantized_name"].startswith(layer["name"]) for layer in found["layers"])
        # What only MAXIMUM reads takes its range, and loses values that would not have counted.
        assert all((layer["snr_db"] or 99) > 12 or layer["saturation"] for layer in found["layers"])
    whole = cut(model, "whole.tflite")
    for mine, theirs in zip(stock(whole, *data.values()), stock(model, *data.values()), strict=True):
        np.testing.assert_array_equal(mine, theirs)


def single_ops(toy, x):
    """Each takes `x`, of shape 1×4×4×4, or `positive`."""

    def ints(*values):
        return toy.constant(values, "int32")

    def positive():
        return toy.add("positive", toy.op("LOGISTIC", "squashed", [x]), toy.constant([0.5]))

    def mask():
        return toy.constant(toy.random.random((1, 4, 4, 4)) < 0.5, "bool")

    def other():
        return toy.op("TANH", "other", [x])

    def picks():
        return toy.op(
            "ARG_MAX", "picks", [toy.reshape("rows", x, [16, 4]), ints(1)], tflite.ArgMaxOptionsT(2), [16], "int32"
        )

    pad, keep = [[0, 0], [1, 1], [1, 1], [0, 0]], tflite.ReducerOptionsT(True)
    return {
        "BATCH_MATMUL": lambda: ([x, other()], tflite.BatchMatMulOptionsT(), None),
        "BROADCAST_TO": lambda: ([x, ints(2, 4, 4, 4)], None, [2, 4, 4, 4]),
        "DEPTHWISE_CONV_2D": lambda: (
            [x, toy.constant(toy.weights(1, 3, 3, 4)), toy.constant([1] * 4)],
            tflite.DepthwiseConv2DOptionsT(0, 1, 1, 1),
            None,
        ),
        "DIV": lambda: ([x, positive()], tflite.DivOptionsT(), None),
        "DYNAMIC_UPDATE_SLICE": lambda: ([x, other(), ints(0, 0, 0, 0)], None, None),
        "GATHER": lambda: ([toy.constant(toy.weights(4, 6)), picks()], tflite.GatherOptionsT(), [16, 6]),
        "GELU": lambda: ([x], tflite.GeluOptionsT(), None),
        "HARD_SWISH": lambda: ([x], None, None),
        "MAX_POOL_2D": lambda: ([x], tflite.Pool2DOptionsT(1, 2, 2, 2, 2), [1, 2, 2, 4]),
        "MEAN": lambda: ([x, ints(1, 2)], keep, [1, 1, 1, 4]),
        "MIRROR_PAD": lambda: ([x, ints(*pad)], tflite.MirrorPadOptionsT(), [1, 6, 6, 4]),
        "PACK": lambda: ([x, other()], tflite.PackOptionsT(2, 1), [1, 2, 4, 4, 4]),
        "PAD": lambda: ([x, ints(*pad)], None, [1, 6, 6, 4]),
        "PADV2": lambda: ([x, ints(*pad), toy.constant(1.5)], None, [1, 6, 6, 4]),
        "REDUCE_MIN": lambda: ([x, ints(1)], keep, [1, 1, 4, 4]),
        "RESIZE_BILINEAR": lambda: ([x, ints(8, 8)], tflite.ResizeBilinearOptionsT(), [1, 8, 8, 4]),
        "RSQRT": lambda: ([positive()], None, None),
        "SELECT_V2": lambda: ([mask(), x, other()], None, [1, 4, 4, 4]),
        "SLICE": lambda: ([x, ints(0, 1, 1, 0), ints(1, 2, 2, 4)], None, [1, 2, 2, 4]),
        "SOFTMAX": lambda: ([x], tflite.SoftmaxOptionsT(1.0), None),
        "SPACE_TO_DEPTH": lambda: ([x], tflite.SpaceToDepthOptionsT(2), [1, 2, 2, 16]),
        "SQRT": lambda: ([positive()], None, None),
        "SQUARED_DIFFERENCE": lambda: ([x, other()], None, None),
        "SUM": lambda: ([x, ints(3)], keep, [1, 4, 4, 1]),
        "TRANSPOSE": lambda: ([x, ints(0, 3, 1, 2)], None, None),
        "TRANSPOSE_CONV": lambda: (
            [ints(1, 4, 4, 4), toy.constant(toy.weights(4, 3, 3, 4)), x, toy.constant([1] * 4)],
            tflite.TransposeConvOptionsT(0, 1, 1),
            [1, 4, 4, 4],
        ),
    }


@pytest.mark.parametrize("op", single_ops(None, None))
def test_each_op_comes_out_right(tmp_path, op):
    toy, data = Toy(), normal(16, 4, 4, 4)
    result = toy.op(op, "result", *single_ops(toy, toy.input("x", [1, 4, 4, 4]))[op]())
    model = toy.save(tmp_path / "float.tflite", result)

    rough = quantize(model, data)

    assert types(rough)["result_int8"] == "int8"
    found = compare(model, rough, data, "float-per-layer")["layers"][-1]
    assert found["name"] == "result" and found["snr_db"] > 25
