"""Small ONNX models built by hand, and the stock runtime and quantizer to check them with."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization


class Net:
    """Nodes get no names, as in many real files."""

    def __init__(self, opset=17, seed=0):
        self.random = np.random.default_rng(seed)
        self.opset = opset
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, name, shape, dtype="float32"):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, values, dtype="float32"):
        self.initializers.append(numpy_helper.from_array(np.array(values, dtype), f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def weights(self, *shape):
        return self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))

    def op(self, op, name, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def dense(self, name, x, weights):
        return self.op("MatMul", name, x, self.constant(weights))

    def gemm(self, name, x, before, after):
        bias = self.constant(self.random.normal(size=after) / 4)
        return self.op("Gemm", name, x, self.constant(self.weights(after, before)), bias, transB=1)

    def conv(self, name, x, before, after):
        weights, bias = self.constant(self.weights(after, before, 3, 3)), self.constant([0.3] * after)
        return self.op("Conv", name, x, weights, bias, pads=[1] * 4)

    def save(self, path, *outputs, **saving):
        ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, ends, self.initializers)
        domains = {node.domain for node in self.nodes if node.domain}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        helper.set_model_props(model, {"labels": "cat, dog"})
        onnx.save(onnx.shape_inference.infer_shapes(model), path, **saving)
        return path


CNN_LAYERS = ["stem", "active", "left", "right", "join", "pool", "flat", "logits"]


def cnn(path, opset=17, **saving):
    """Takes any number of 3×8×8 images. `left` and `right` differ in their weights alone."""
    net = Net(opset)
    stem = net.op("Relu", "active", net.conv("stem", net.input("image", ["batch", 3, 8, 8]), 3, 16))
    join = net.op("Add", "join", net.conv("left", stem, 16, 16), net.conv("right", stem, 16, 16))
    pool = net.op("MaxPool", "pool", join, kernel_shape=[2, 2], strides=[2, 2])
    return net.save(path, net.gemm("logits", net.op("Flatten", "flat", pool), 256, 10), **saving)


def attention(path):
    """Takes tokens and a mask of any length, and works out shapes as it runs, like an export of a transformer."""
    net = Net(opset=11)
    ids, mask = (net.input(name, ["batch", "tokens"], "int64") for name in ("ids", "mask"))
    embedded = net.op("Gather", "embedded", net.constant(net.random.normal(size=(100, 32))), ids)
    query, key, value = (net.dense(name, embedded, net.weights(32, 32) / 2) for name in ("query", "key", "value"))
    scores = net.op("MatMul", "scores", query, net.op("Transpose", "turned", key, perm=[0, 2, 1]))
    wide = net.op("Cast", "wide", net.op("Unsqueeze", "row", mask, axes=[1]), to=onnx.TensorProto.FLOAT)
    penalty = net.op("Mul", "penalty", net.op("Sub", "hidden", net.constant(1), wide), net.constant(-3.4e38))
    shares = net.op("Softmax", "shares", net.op("Add", "masked", scores, penalty), axis=-1)
    mixed = net.op("Reshape", "same", net.op("MatMul", "mixed", shares, value), net.op("Shape", "shape", embedded))
    return net.save(path, net.dense("y", mixed, net.weights(32, 32)))


def tokens(count, length, seed=0):
    random = np.random.default_rng(seed)
    mask = np.arange(length) < random.integers(2, length + 1, (count, 1))
    return {"ids": random.integers(0, 100, (count, length)), "mask": mask.astype("int64")}


def stock(model, level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL, **inputs):
    """Return each output, from running the samples one at a time."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    session = onnxruntime.InferenceSession(model, options)
    rows = [session.run(None, feed) for feed in _feeds(inputs)]
    return [np.concatenate(output) for output in zip(*rows, strict=True)]


def _feeds(inputs):
    return (
        {name: row[None] for name, row in zip(inputs, rows, strict=True)} for rows in zip(*inputs.values(), strict=True)
    )


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.feeds = _feeds(inputs)

    def get_next(self):
        return next(self.feeds, None)


def stock_quantized(model, form, **inputs):
    """Return the model as ONNX Runtime's own functions quantize it."""
    file = model.with_name(f"{form}.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(model, file, weight_type=quantization.QuantType.QUInt8)
        return file
    choices = {
        "qdq": {},
        "pairs on weights": {"extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}},
        "operators": {
            "quant_format": quantization.QuantFormat.QOperator,
            "activation_type": quantization.QuantType.QUInt8,
            "per_channel": True,
        },
    }
    quantization.quantize_static(model, file, _Reader(inputs), **choices[form])
    return file


def edited(model, change):
    proto = onnx.load(model)
    change(proto.graph)
    onnx.save(proto, model.with_name("changed.onnx"))
    return model.with_name("changed.onnx")
