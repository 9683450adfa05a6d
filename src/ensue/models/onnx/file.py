"""ONNX files, read into a light graph and its weights, and written back.

Large weights are kept apart from the graph, as arrays. Copying, editing or loading a graph then costs little, and
weights in external files are mapped and never copied, so they may be of any size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ensue.errors import Mistake
from ensue.models.contents import LARGEST, read_model
from ensue.models.grid import Array
from ensue.models.onnx.schema import DTYPES, is_standard, onnx, reads, subgraphs

# Shape inference reads small constants, such as the target of a Reshape, so those stay in the graph.
_LEAST_KEPT_APART = 1024


class Document(NamedTuple):
    """A ModelProto whose large initializers are marked as external, and their values by name."""

    proto: Any
    weights: dict[str, Array]

    def copy(self) -> Document:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return Document(proto, dict(self.weights))

    def values(self, initializer: Any) -> Array:
        if initializer.name in self.weights:
            return self.weights[initializer.name]
        return np.asarray(onnx.numpy_helper.to_array(initializer))

    def add(self, name: str, values: Array) -> None:
        """Add an initializer."""
        if values.size < _LEAST_KEPT_APART:
            self.proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        else:
            data_type = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
            self.set_apart(self.proto.graph.initializer.add(name=name, data_type=data_type, dims=values.shape), values)

    def set_apart(self, initializer: Any, values: Array) -> None:
        stub = onnx.TensorProto(name=initializer.name, data_type=initializer.data_type, dims=initializer.dims)
        stub.data_location = onnx.TensorProto.EXTERNAL
        stub.external_data.add(key="location", value="memory")
        initializer.CopyFrom(stub)
        self.weights[initializer.name] = values

    def take_in(self, initializer: Any) -> None:
        """Put the values of an initializer that was kept apart back into the graph."""
        if initializer.name in self.weights:
            initializer.CopyFrom(onnx.numpy_helper.from_array(self.weights.pop(initializer.name), initializer.name))


def lightened(proto: Any, weights: dict[str, Array]) -> Document:
    """Keep the large initializers of `proto` apart. `weights` has the values of those that already are."""
    document = Document(proto, {})
    for initializer in proto.graph.initializer:
        if initializer.data_location == onnx.TensorProto.EXTERNAL:
            document.set_apart(initializer, weights[initializer.name])
        elif _belongs_apart(initializer):
            document.set_apart(initializer, onnx.numpy_helper.to_array(initializer))
    return document.copy()  # A message frees what was cleared from it only when it is dropped as a whole.


def _belongs_apart(tensor: Any) -> bool:
    return tensor.data_type in DTYPES and math.prod(tensor.dims) >= _LEAST_KEPT_APART


def read(path: Path) -> Document:
    """Return a checked model whose nodes are in execution order, and whose constants are all initializers."""
    proto = _parse(path)
    graph = proto.graph
    _constants_to_initializers(graph)
    try:
        mapped = {}
        for initializer in graph.initializer:
            if _is_external(initializer) and _belongs_apart(initializer):
                data = _external_bytes(path, initializer)
                mapped[initializer.name] = data.view(DTYPES[initializer.data_type]).reshape(initializer.dims)
        for tensor in _tensors(proto):
            if _is_external(tensor) and tensor.name not in mapped:
                tensor.raw_data = _external_bytes(path, tensor).tobytes()
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
        document = lightened(proto, mapped)
        for initializer in document.proto.graph.initializer:
            document.values(initializer)
    except (ValueError, TypeError, KeyError) as error:
        raise Mistake(f"{path} is a damaged model: some weights do not fit their shape or type ({error}).") from None
    # Old files list their weights among the inputs. That is optional from version 4 of the format.
    remove_inputs(document.proto.graph, {initializer.name for initializer in document.proto.graph.initializer})
    document.proto.ir_version = max(proto.ir_version, 4)
    sort_nodes(document.proto.graph, str(path))
    _merge_repeated_conversions(document.proto.graph)
    return document


def external_files(path: Path) -> set[Path]:
    return {_location(path, tensor) for tensor in _tensors(_parse(path)) if _is_external(tensor)}


def serialize(document: Document, title: str) -> bytes:
    if sum(values.nbytes for values in document.weights.values()) + document.proto.ByteSize() > LARGEST:
        raise Mistake(f"{title} would be larger than 2 GiB, the most that one ONNX file holds. Cut a smaller part.")
    whole = document.copy()
    for initializer in whole.proto.graph.initializer:
        whole.take_in(initializer)
    return bytes(whole.proto.SerializeToString(deterministic=True))


def remove_inputs(graph: Any, names: set[str]) -> None:
    for value in [value for value in graph.input if value.name in names]:
        graph.input.remove(value)


def replace_all(field: Any, items: list[Any]) -> None:
    """Set a repeated field of a message."""
    del field[:]
    field.extend(items)


def sort_nodes(graph: Any, title: str) -> None:
    """Put the nodes in execution order, and leave them in the file's order as far as that allows."""
    known = {value.name for value in (*graph.input, *graph.initializer)}
    known.update(sparse.values.name for sparse in graph.sparse_initializer)
    nodes = list(graph.node)
    producers = {name: number for number, node in enumerate(nodes) for name in node.output}
    ordered: dict[int, Any] = {}
    for start in range(len(nodes)):
        path = [start]
        while path:
            node = nodes[path[-1]]
            missing = next((name for name in reads(node) if name not in known), None)
            if missing is None:
                ordered[path.pop()] = node
                known.update(node.output)
            elif missing not in producers or len(path) > len(nodes):
                raise Mistake(
                    f"{title} is a damaged model: nothing makes {missing} before it is read. Export it again."
                )
            else:
                path.append(producers[missing])
    for value in graph.output:
        if value.name not in known:
            raise Mistake(f"{title} is a damaged model: nothing makes its output {value.name}. Export it again.")
    replace_all(graph.node, list(ordered.values()))


def _parse(path: Path) -> Any:
    from google.protobuf.message import DecodeError

    data = read_model(path, "so it is no ONNX file. Export it with external weights.")
    if not data:
        raise Mistake(f"{path} is not an ONNX model: it is empty. Copy or export it again.")
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError:
        proto = None
    if proto is not None and proto.graph.output and proto.opset_import:
        return proto
    if data.startswith(b"\x08"):
        raise Mistake(f"{path} is cut short or damaged: it starts like an ONNX model. Copy or export it again.")
    raise Mistake(f"{path} is not an ONNX model: it does not start like one. Give an .onnx or .tflite file.")


def _constants_to_initializers(graph: Any) -> None:
    others = []
    for node in graph.node:
        is_constant = node.op_type == "Constant" and is_standard(node.domain) and len(node.output) == 1
        if is_constant and len(node.attribute) == 1 and node.attribute[0].HasField("t"):
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
        else:
            others.append(node)
    replace_all(graph.node, others)


def _merge_repeated_conversions(graph: Any) -> None:
    """Some tools quantize a tensor once for each of its readers. With one conversion it has one integer form."""
    outputs = {value.name for value in graph.output}
    first: dict[tuple[Any, ...], str] = {}
    renamed: dict[str, str] = {}
    kept = []
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        if node.op_type == "QuantizeLinear" and len(node.output) == 1 and node.output[0] not in outputs:
            work = (*node.input, *(one.SerializeToString() for one in node.attribute))
            if first.setdefault(work, node.output[0]) != node.output[0]:
                renamed[node.output[0]] = first[work]
                continue
        kept.append(node)
    replace_all(graph.node, kept)


def _tensors(proto: Any) -> Iterator[Any]:
    """Yield every stored tensor, also those of subgraphs, functions and attributes."""
    yield from proto.graph.initializer
    nodes = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    while nodes:
        node = nodes.pop()
        for one in node.attribute:
            yield from [one.t] if one.HasField("t") else one.tensors
        for graph in subgraphs(node):
            yield from graph.initializer
            nodes += graph.node


def _is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def _location(path: Path, tensor: Any) -> Path:
    location = Path(next((entry.value for entry in tensor.external_data if entry.key == "location"), ""))
    if location.is_absolute() or ".." in location.parts or not location.parts:
        raise Mistake(f"{path} keeps weights in '{location}', which is not inside its folder, as ONNX demands.")
    return path.parent / location


def _external_bytes(path: Path, tensor: Any) -> Array:
    file = _location(path, tensor)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        size = file.stat().st_size
        offset = int(entries.get("offset", 0))
        if "length" in entries:
            length = int(entries["length"])
        elif tensor.data_type in DTYPES:
            length = math.prod(tensor.dims) * DTYPES[tensor.data_type].itemsize
        else:
            length = size - offset
        if offset + length > size:
            raise Mistake(
                f"{file}, which holds the weights of {path}, is cut short: it has {size:,} bytes, and "
                f"{tensor.name} ends at {offset + length:,}. Copy it again."
            )
        return np.asarray(np.memmap(file, np.uint8, "r", offset, length)) if length else np.zeros(0, np.uint8)
    except OSError as error:
        raise Mistake(
            f"{path} keeps its weights in {file}, which cannot be read: {error.strerror}. "
            "Put that file beside the model."
        ) from None
