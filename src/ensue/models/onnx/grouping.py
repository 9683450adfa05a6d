"""Which nodes of an ONNX graph make up one layer.

A quantized op is spread over several nodes. Grouping them gives a graph like the float one, whose tensors are integers
with a scale. There are three forms:

- QDQ: DequantizeLinear on each input, the float op, and QuantizeLinear on its output.
- An integer op, such as QLinearConv, that takes scales and zero points as further inputs.
- Dynamic: DynamicQuantizeLinear, then MatMulInteger or ConvInteger, then Cast and Mul to scale the sums back.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from ensue.models.onnx.schema import attribute, reads


class Parameters(NamedTuple):
    """The names of the tensors that hold another's scale and zero point."""

    scale: str
    zero: str  # It is empty if omitted.
    axis: int


class _IntegerOp(NamedTuple):
    """The float op that an integer op computes, and the places of its operands among its inputs.

    In a QLinear op each operand but the bias is followed by its scale and its zero point.
    """

    kind: str
    operands: tuple[int, ...]
    output_scale: int | None = None


_INTEGER_OPS = {
    "QLinearConv": _IntegerOp("Conv", (0, 3, 8), 6),
    "QLinearMatMul": _IntegerOp("MatMul", (0, 3), 6),
    "QLinearAdd": _IntegerOp("Add", (0, 3), 6),
    "QLinearMul": _IntegerOp("Mul", (0, 3), 6),
    "QLinearWhere": _IntegerOp("Where", (0, 1, 4), 7),
    "QGemm": _IntegerOp("Gemm", (0, 3, 6), 7),
    "QLinearAveragePool": _IntegerOp("AveragePool", (0,), 3),
    "QLinearGlobalAveragePool": _IntegerOp("GlobalAveragePool", (0,), 3),
    "QLinearLeakyRelu": _IntegerOp("LeakyRelu", (0,), 3),
    "QLinearSigmoid": _IntegerOp("Sigmoid", (0,), 3),
    "QLinearSoftmax": _IntegerOp("Softmax", (0,), 3),
    "ConvInteger": _IntegerOp("Conv", (0, 1)),
    "MatMulInteger": _IntegerOp("MatMul", (0, 1)),
    "MatMulIntegerToFloat": _IntegerOp("MatMul", (0, 1)),
    "DynamicQuantizeMatMul": _IntegerOp("MatMul", (0, 1)),
    "DynamicQuantizeLSTM": _IntegerOp("LSTM", (0, 1, 2, 3, 4, 5, 6, 7)),
    "MatMulNBits": _IntegerOp("MatMul", (0, 1)),
    "GatherBlockQuantized": _IntegerOp("Gather", (0, 1)),
}
# These pass integers on with the scale that they came with.
COPYING_OPS = ("AveragePool", "Flatten", "MaxPool", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_KEEPING_SCALE = (*COPYING_OPS, "Clip", "Gather", "Identity", "Relu", "Resize", "Split")


@dataclass(frozen=True)
class Group:
    """The nodes of one layer. A node that prepares an input may belong to several groups."""

    main: int
    nodes: list[int]  # In execution order.
    kind: str
    operands: list[str]  # An omitted one is empty.
    outputs: list[str]


class Grouping:
    """The groups of a graph, and what they say about its tensors."""

    def __init__(self, graph: Any) -> None:
        self.nodes = list(graph.node)
        self.stored = {initializer.name for initializer in graph.initializer}
        self.graph_outputs = {value.name for value in graph.output}
        self.producer = {name: number for number, node in enumerate(self.nodes) for name in node.output if name}
        self.readers: dict[str, list[int]] = defaultdict(list)
        for number, node in enumerate(self.nodes):
            for name in dict.fromkeys(reads(node)):
                self.readers[name].append(number)
        self.parameters = self._parameters()
        # A tensor inside a group is known by the one at the group's edge that has the same values.
        self.stands_for: dict[str, str] = {}
        self.groups: list[Group] = []
        followers: set[int] = set()
        for number in range(len(self.nodes)):
            if number not in followers and not self._only_prepares(number):
                group = self._group(number)
                followers.update(group.nodes)
                self.groups.append(group)
        self.groups.sort(key=lambda group: group.nodes[-1])

    def _op_making(self, name: str) -> str | None:
        return self.nodes[self.producer[name]].op_type if name in self.producer else None

    def _prepares(self, number: int) -> bool:
        """Say whether the node converts an input, or works out a scale, for the ops that read it."""
        node = self.nodes[number]
        if node.op_type in ("DequantizeLinear", "DynamicQuantizeLinear"):
            return True
        return node.op_type == "Mul" and any(self._op_making(name) == "DynamicQuantizeLinear" for name in node.input)

    def _only_prepares(self, number: int) -> bool:
        return self._prepares(number) and self.graph_outputs.isdisjoint(self.nodes[number].output)

    def _sole_reader(self, name: str, op: str) -> int | None:
        readers = self.readers[name]
        if len(readers) == 1 and self.nodes[readers[0]].op_type == op and name not in self.graph_outputs:
            return readers[0]
        return None

    def _group(self, main: int) -> Group:
        node = self.nodes[main]
        members = [main]
        outputs = [name for name in node.output if name]
        if node.op_type in ("MatMulInteger", "ConvInteger"):
            members += self._rescaling(main)
            outputs = list(self.nodes[members[-1]].output)
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            for place, name in enumerate(outputs):
                quantize = self._sole_reader(name, "QuantizeLinear")
                if quantize is not None and self.nodes[quantize].input[0] == name:
                    members.append(quantize)
                    outputs[place] = self.stands_for[name] = self.nodes[quantize].output[0]
        members = self._with_preparation(members)
        kind, names = _kind_and_operands(node)
        operands = [self._behind_preparation(name) for name in names]
        made = {name for number in members for name in self.nodes[number].output}
        for number in members:
            for name in reads(self.nodes[number]):
                if name not in made and name not in self.stored and name not in operands:
                    operands.append(name)
        return Group(main, members, kind, operands, outputs)

    def _rescaling(self, main: int) -> list[int]:
        """Return the nodes that turn an op's integer sums into floats, and add a convolution's bias."""
        found = []
        node = self.nodes[main]
        for op in ("Cast", "Mul", "Add") if node.op_type == "ConvInteger" else ("Cast", "Mul"):
            reader = self._sole_reader(node.output[0], op)
            if reader is None:
                break
            if op == "Add" and not any(self._is_reshaped_constant(name) for name in self.nodes[reader].input):
                break
            found.append(reader)
            node = self.nodes[reader]
        return found

    def _is_reshaped_constant(self, name: str) -> bool:
        if self._op_making(name) == "Reshape":
            return self.stored.issuperset(self.nodes[self.producer[name]].input)
        return name in self.stored

    def _with_preparation(self, members: list[int]) -> list[int]:
        found = set(members)
        pending = list(members)
        while pending:
            for name in reads(self.nodes[pending.pop()]):
                number = self.producer.get(name)
                if number is not None and number not in found and self._prepares(number):
                    found.add(number)
                    pending.append(number)
        return sorted(found)

    def _behind_preparation(self, name: str) -> str:
        while self._op_making(name) in ("DequantizeLinear", "DynamicQuantizeLinear"):
            source: str = self.nodes[self.producer[name]].input[0]
            if name not in self.graph_outputs:
                self.stands_for[name] = source
            name = source
        return name

    def _parameters(self) -> dict[str, Parameters]:
        """A tensor means what its readers take it to mean, so their parameters replace those of its producer."""
        found: dict[str, Parameters] = {}
        for node in self.nodes:
            found.update(_stated_parameters(node))
        for node in self.nodes:
            if node.op_type in _KEEPING_SCALE and node.input[0] in found:
                found.update({name: found[node.input[0]] for name in node.output if name not in found})
        for node in reversed(self.nodes):
            if node.op_type in _KEEPING_SCALE and node.output[0] in found:
                found.setdefault(node.input[0], found[node.output[0]])
        return found


def _kind_and_operands(node: Any) -> tuple[str, list[str]]:
    inputs = list(node.input)
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return node.op_type, inputs[:1]
    if node.op_type == "QLinearConcat":
        return "Concat", inputs[2::3]
    if node.op_type in _INTEGER_OPS:
        op = _INTEGER_OPS[node.op_type]
        return op.kind, [inputs[place] for place in op.operands if place < len(inputs)]
    return node.op_type, inputs


def _stated_parameters(node: Any) -> dict[str, Parameters]:
    """Return the scales and zero points that a node states for its inputs and its output."""
    inputs = dict(enumerate(node.input))

    def at(scale: int, axis: int = 0) -> Parameters:
        return Parameters(inputs.get(scale, ""), inputs.get(scale + 1, ""), axis)

    if node.op_type == "QuantizeLinear":
        return {node.output[0]: at(1, attribute(node, "axis", 1))}
    if node.op_type == "DequantizeLinear":
        return {inputs[0]: at(1, attribute(node, "axis", 1))}
    if node.op_type == "QLinearConcat":
        return {node.output[0]: at(0)} | {inputs[place]: at(place + 1) for place in range(2, len(inputs), 3)}
    op = _INTEGER_OPS.get(node.op_type)
    if op is None or op.output_scale is None:
        return {}
    has_channels_first = op.kind == "Conv" or attribute(node, "transB", 0)
    scaled = op.operands[1:] if op.kind == "Where" else op.operands[:2]
    found = {inputs[place]: at(place + 1, 0 if has_channels_first else -1) for place in scaled}
    return found | {node.output[0]: at(op.output_scale)}
