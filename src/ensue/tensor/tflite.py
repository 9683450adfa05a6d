"""StableHLO text to a `.tflite` model, with LiteRT's converter."""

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
        from litert_converter.mlir.dialects import func
except ImportError:
    raise missing_extra("tensor", "Writing .tflite") from None


def converted(text: str, inputs: list[str], outputs: list[str]) -> bytes:
    context = ir.Context()
    converter.prepare_mlir_context(context)
    try:
        with _silenced(), context, ir.Location.unknown():
            module = ir.Module.parse(text)
            converter.set_signature(module.operation, _SIGNATURE, inputs, outputs)
            converter.run_convert_to_tfl_passes(module, passmanager.PassManager(), converter.ConvertToTFLConfig())
            _outline_loops(module)
            _name_arguments(module)
            model: bytes = converter.export_flatbuffer_to_bytes(module.operation)
            # The converter passes on some operations, such as sorting, that the runtime does not have.
            Interpreter(model_content=model).allocate_tensors()
    except (ValueError, RuntimeError, ir.MLIRError) as error:
        named = re.search(r"(?:legalize operation|opcode|error:) '([\w.]+)'", str(error))
        cause = f"LiteRT cannot take its {named[1]}" if named else " ".join(str(error).split())[:300].rstrip(".")
        raise NotConvertible(cause + " in float64" * ("f64>" in str(error))) from None
    return model


def _nested(operation: Any) -> Iterator[Any]:
    """Yield the operations inside one, each after those inside it."""
    for region in operation.regions:
        for block in region.blocks:
            for child in list(block.operations):
                yield from _nested(child.operation)
                yield child.operation


def _outline_loops(module: Any) -> None:
    """The format wants each region of a loop to be one call of a function; the converter leaves them inline."""
    loops = [one for one in _nested(module.operation) if one.name == "tfl.while"]
    for number, loop in enumerate(loops):
        _outline(loop, module, f"while{number}")


def _name_arguments(module: Any) -> None:
    """The writer finds a branch's inputs by name, and takes tensor 0 for an argument of a function that has none."""
    for function in module.body.operations:
        if function.name.value != _SIGNATURE:
            for index, argument in enumerate(function.arguments):
                argument.set_location(ir.Location.name(f"{function.name.value}_arg{index}"))


def _outline(loop: Any, module: Any, name: str) -> None:
    blocks = [region.blocks[0] for region in loop.regions]
    inner = list(_nested(loop))
    defined = {value for one in inner for value in one.results}
    defined |= {value for one in (loop, *inner) for region in one.regions for value in region.blocks[0].arguments}
    # A function sees nothing outside itself, so what the loop reads from there goes round with it.
    free = list(dict.fromkeys(value for one in inner for value in one.operands if value not in defined))
    constants = [value for value in free if _is_constant(value)]
    carried = [value for value in free if not _is_constant(value)]
    operands = [*loop.operands, *carried]
    kinds = [value.type for value in operands]
    attributes = {key: loop.attributes[key] for key in ("is_stateless",) if key in loop.attributes}
    made = ir.Operation.create("tfl.while", kinds, operands, attributes, regions=2, ip=ir.InsertionPoint(loop))
    for block, region, role in zip(blocks, made.regions, ("cond", "body"), strict=True):
        *body, end = [one.operation for one in block.operations]
        results = kinds if role == "body" else [end.operands[0].type]
        function = func.FuncOp(
            f"{name}_{role}", (kinds, results), visibility="private", ip=ir.InsertionPoint(module.body)
        )
        entry = function.add_entry_block()
        passed = list(entry.arguments)[len(loop.operands) :]
        with ir.InsertionPoint(entry):
            copies = [value.owner.operation.clone().result for value in constants]
            last = func.ReturnOp([*end.operands, *(passed if role == "body" else ())])
        for one in body:
            one.move_before(last)
        renamed = dict(zip([*block.arguments, *carried, *constants], [*entry.arguments, *copies], strict=True))
        for one in _nested(function.operation):
            for index, value in enumerate(one.operands):
                one.operands[index] = renamed.get(value, value)
        with ir.InsertionPoint(caller := region.blocks.append(*kinds)):
            ir.Operation.create("tfl.yield", operands=list(func.CallOp(function, list(caller.arguments)).results))
    for old, new in zip(loop.results, made.results, strict=False):
        old.replace_all_uses_with(new)
    loop.erase()


def _is_constant(value: Any) -> bool:
    return not isinstance(value.owner, ir.Block) and not len(value.owner.operands)
