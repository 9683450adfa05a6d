"""Turns StableHLO text into a `.tflite` model with LiteRT's converter, and runs such a model."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from ensue.errors import missing_extra
from ensue.tensor.program import NotConvertible

_SIGNATURE = "serving_default"


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The converter and the runtime greet whoever loads them, from C++."""
    with open(os.devnull, "w") as nowhere:
        kept = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept, 2)
            os.close(kept)


try:
    with _silenced():
        from ai_edge_litert.interpreter import Interpreter
        from litert_converter import converter_api_ext as converter
        from litert_converter.mlir import ir, passmanager

        from ensue.tensor.tflite import loops
except ImportError:
    raise missing_extra("tensor", "Writing .tflite") from None


def converted(text: str, inputs: list[str], outputs: list[str]) -> bytes:
    """Return a model whose signature has these names. Raises NotConvertible."""
    context = ir.Context()
    converter.prepare_mlir_context(context)
    options = converter.ConvertToTFLConfig()
    options.canonicalizing_inf_as_min_max_float = False  # With it, `isinf` is never true.
    try:
        with _silenced(), context, ir.Location.unknown():
            module = ir.Module.parse(text)
            converter.set_signature(module.operation, _SIGNATURE, inputs, outputs)
            converter.run_convert_to_tfl_passes(module, passmanager.PassManager(), options)
            loops.outline_loops(module)
            loops.name_arguments(module, _SIGNATURE)
            _name_last_layers(module)
            model: bytes = converter.export_flatbuffer_to_bytes(module.operation)
            # The converter passes on some operations, such as sorting, that the runtime does not have.
            Interpreter(model_content=model).allocate_tensors()
    except (ValueError, RuntimeError, ir.MLIRError) as error:
        raise NotConvertible(_cause(str(error))) from None
    return model


def _name_last_layers(module: Any) -> None:
    """The tensor of a result is named after the signature. This puts the name of its layer before that."""
    main = ir.SymbolTable(module.operation)[_SIGNATURE]
    ends = {entry.name: entry.attr for entry in main.attributes["tf.entry_function"]}
    results = list(main.body.blocks[0].operations)[-1].operands
    names = []
    for result, name in zip(results, ends["outputs"].value.split(","), strict=True):
        layers = [] if isinstance(result.owner, ir.Block) else re.findall(r'"([^"]+)"', str(result.owner.location))
        names.append(";".join([*layers[-1:], name]).replace(",", " "))
    main.attributes["tf.entry_function"] = ir.DictAttr.get({**ends, "outputs": ir.StringAttr.get(",".join(names))})


def _cause(message: str) -> str:
    named = re.search(r"(?:legalize operation|opcode|error:) '([\w.]+)'", message)
    named = named or re.search(r"TF Select ops: (\w+)", message)
    cause = f"LiteRT cannot take its {named[1]}" if named else _one_line(message)
    return f"{cause} in float64" if "f64>" in message else cause


def _one_line(message: str) -> str:
    return " ".join(message.split())[:300].rstrip(".")


def run(model: bytes, feeds: dict[str, Any]) -> dict[str, Any]:
    """Run a model as its users will, with the runtime's default kernels. Raises NotConvertible."""
    try:
        with _silenced():
            return dict(Interpreter(model_content=model).get_signature_runner()(**feeds))
    except (ValueError, RuntimeError) as error:
        raise NotConvertible(f"LiteRT fails to run it ({_one_line(str(error))})") from None
