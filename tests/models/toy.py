"""Small models built by hand, and the stock runtime to check them in."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite
from ai_edge_litert.interpreter import Interpreter

RELU = tflite.ActivationFunctionType.RELU


class Toy:
    """Makes files as old converters did: no signature, and the opcode in the deprecated field."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.graph = tflite.SubGraphT([], [], [], [])
        self.flat = tflite.ModelT(3, [], [self.graph], buffers=[tflite.BufferT()])

    def subgraph(self):
        self.graph = tflite.SubGraphT([], [], [], [])
        self.flat.subgraphs.append(self.graph)
        return len(self.flat.subgraphs) - 1

    def tensor(self, name, shape, dtype="float32", **fields):
        kind = getattr(tflite.TensorType, str(dtype).upper())
        self.graph.tensors.append(tflite.TensorT(list(shape), kind, name=name, **fields))
        return len(self.graph.tensors) - 1

    def shape(self, index):
        return self.graph.tensors[index].shape

    def input(self, name, shape, dtype="float32", **fields):
        self.graph.inputs.append(self.tensor(name, shape, dtype, **fields))
        return self.graph.inputs[-1]

    def constant(self, values, dtype="float32", **fields):
        values = np.array(values, dtype)
        self.flat.buffers.append(tflite.BufferT(values.reshape(-1).view(np.uint8)))
        return self.tensor(None, values.shape, dtype, buffer=len(self.flat.buffers) - 1, **fields)

    def apply(self, op, inputs, outputs, options=None, custom=None):
        code = getattr(tflite.BuiltinOperator, op)
        version = 2 if op == "BROADCAST_TO" else 1
        self.flat.operatorCodes.append(tflite.OperatorCodeT(min(code, 127), custom, version, code if code > 126 else 0))
        kind = getattr(tflite.BuiltinOptions, type(options).__name__[:-1]) if options else 0
        self.graph.operators.append(tflite.OperatorT(len(self.flat.operatorCodes) - 1, inputs, outputs, kind, options))

    def op(self, op, name, inputs, options=None, shape=None, dtype="float32", custom=None):
        output = self.tensor(name, self.shape(inputs[0]) if shape is None else shape, dtype)
        self.apply(op, inputs, [output], options, custom)
        return output

    def weights(self, *shape):
        return self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))

    def dense(self, name, x, width, activation=0, weights=None, bias=None):
        if not isinstance(weights, int):
            weights = self.constant(self.weights(width, self.shape(x)[-1]) if weights is None else weights)
        bias = self.constant(self.random.normal(size=width) / 4 if bias is None else bias)
        options = tflite.FullyConnectedOptionsT(activation)
        return self.op("FULLY_CONNECTED", name, [x, weights, bias], options, [self.shape(x)[0], width])

    def conv(self, name, x, channels, activation=RELU):
        operands = [self.constant(self.weights(channels, 3, 3, self.shape(x)[3])), self.constant([0.3] * channels)]
        options = tflite.Conv2DOptionsT(0, 1, 1, activation)
        return self.op("CONV_2D", name, [x, *operands], options, [*self.shape(x)[:3], channels])

    def add(self, name, a, b):
        return self.op("ADD", name, [a, b], tflite.AddOptionsT())

    def reshape(self, name, x, shape):
        return self.op("RESHAPE", name, [x, self.constant(shape, "int32")], shape=shape)

    def sign(self, inputs, outputs, key="serving_default", subgraph=0):
        ends = [[tflite.TensorMapT(name, index) for name, index in side.items()] for side in (inputs, outputs)]
        self.flat.signatureDefs = [*(self.flat.signatureDefs or []), tflite.SignatureDefT(*ends, key, subgraph)]

    def save(self, path, *outputs):
        self.flat.subgraphs[0].outputs = list(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.flat.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


CNN_LAYERS = ["stem", "left", "right", "join", "pool", "flat", "logits"]


def cnn(path):
    """Takes 8×8×3. `left` and `right` differ in their weights alone."""
    toy = Toy()
    stem = toy.conv("stem", toy.input("image", [1, 8, 8, 3]), 16)
    join = toy.add("join", toy.conv("left", stem, 16), toy.conv("right", stem, 16))
    pool = toy.op("AVERAGE_POOL_2D", "pool", [join], tflite.Pool2DOptionsT(1, 2, 2, 2, 2), [1, 4, 4, 16])
    return toy.save(path, toy.dense("logits", toy.reshape("flat", pool, [1, 256]), 10))


def mlp(path, batch=1, outlier=0.0, depth=4):
    """Takes 16 values. With `outlier`, one unit of `d1` is that much larger than the rest, and `d2` undoes it."""
    toy = Toy()
    x = toy.input("x", [batch, 16])
    for number in range(depth):
        weights = toy.weights(16, 16)
        if outlier and number == 1:
            weights[0] *= outlier
        if outlier and number == 2:
            weights[:, 0] /= outlier
        x = toy.dense(f"d{number}", x, 16, weights=weights)
    return toy.save(path, x)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def saved(path, *array, **arrays):
    np.save(path, *array) if array else np.savez(path, **arrays)
    return path


def stock(model, *inputs):
    """Return each output for each row of `inputs`, from a fresh interpreter every time."""
    rows = []
    for sample in zip(*inputs, strict=True):
        runtime = Interpreter(model_path=str(model))
        runtime.allocate_tensors()
        for detail, values in zip(runtime.get_input_details(), sample, strict=True):
            runtime.set_tensor(detail["index"], values.reshape(detail["shape"]))
        runtime.invoke()
        rows.append([runtime.get_tensor(detail["index"])[0] for detail in runtime.get_output_details()])
    return [np.array(output) for output in zip(*rows, strict=True)]


def error(model, quantized, *inputs):
    pairs = zip(stock(model, *inputs), stock(quantized, *inputs), strict=True)
    return max(relative_error(exact, rough) for exact, rough in pairs)


def relative_error(exact, rough):
    variance = exact.var(axis=0, dtype="float64").mean()
    return np.mean((exact - rough) ** 2) / (variance if variance > 1e-12 else np.mean(exact**2) or 1)
