"""The ONNX format behind the common interface."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ensue.errors import Mistake
from ensue.models.interface import Format, ModelFile, Quantizer, Runtime
from ensue.models.model import Layer
from ensue.models.onnx import file, normalizing
from ensue.models.onnx.graph import OnnxModel
from ensue.models.onnx.runtime import LEVELS, OnnxRuntime


class Onnx(Format[OnnxModel]):
    """`.onnx` files, with their weights inside or in files beside them."""

    kernels = tuple(LEVELS)

    def load(self, path: Path) -> OnnxModel:
        document = file.read(path)
        try:
            return OnnxModel(document, str(path))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"a node lacks what its op needs ({error})"
            raise Mistake(f"{path} is a damaged model: {cause}. Export it again.") from None

    def describe(self, path: Path) -> ModelFile:
        model = self.load(path)
        proto = model.document.proto
        description = proto.doc_string or f"{proto.producer_name} {proto.producer_version}".strip()
        return ModelFile([model], sum(map(model.stored_bytes, model.initializers)), str(description), [])

    def size_on_disk(self, path: Path) -> int:
        return sum(one.stat().st_size for one in {path, *file.external_files(path)})

    def serialize(self, model: OnnxModel, source: Path | None = None) -> bytes:
        return file.serialize(model.document, model.title)

    def start(self, model: OnnxModel, kernels: str, keep: Sequence[int] = (), one_thread: bool = False) -> Runtime:
        return OnnxRuntime(model, model.document, kernels, keep, one_thread)

    def extract(self, model: OnnxModel, layers: Sequence[Layer], inputs: list[int], outputs: list[int]) -> OnnxModel:
        return model.extract(layers, inputs, outputs)

    def normalize(self, model: OnnxModel) -> OnnxModel:
        return normalizing.normalize(model)

    def quantizer(self, model: OnnxModel, recipe: str, io: str) -> Quantizer:
        from ensue.models.onnx import quantizer

        if recipe == "dynamic":
            return quantizer.DynamicQuantizer(model)
        if recipe == "weight-only":
            return quantizer.WeightQuantizer(model, bits=8)
        if recipe == "int4":
            return quantizer.WeightQuantizer(model, bits=4)
        return quantizer.StaticQuantizer(model, recipe, io)
