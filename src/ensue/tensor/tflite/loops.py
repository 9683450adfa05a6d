"""Puts a converted module's loops and branches into the form that the `.tflite` writer needs."""

from __future__ import annotations

from typing import Any

from litert_converter.mlir import ir
from litert_converter.mlir.dialects import func

from ensue.tensor.stablehlo import nested


def outline_loops(module: Any) -> None:
    """The format wants each region of a loop to be one call of a function; the converter leaves them inline."""
    loops = [one for one in nested(module.operation) if one.name == "tfl.while"]
    for number, loop in enumerate(loops):
        with loop.location:
            _outline(loop, module, f"while{number}")


def name_arguments(module: Any, main: str) -> None:
    """The writer finds a branch's inputs by name, and takes tensor 0 for an argument of a function that has none."""
    for function in module.body.operations:
        if function.name.value != main:
            for index, argument in enumerate(function.arguments):
                argument.set_location(ir.Location.name(f"{function.name.value}_arg{index}"))


def _outline(loop: Any, module: Any, name: str) -> None:
    """Replace a loop by one whose condition and body each call a new function."""
    blocks = [region.blocks[0] for region in loop.regions]
    inner = list(nested(loop))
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
        for one in nested(function.operation):
            for index, value in enumerate(one.operands):
                one.operands[index] = renamed.get(value, value)
        with ir.InsertionPoint(caller := region.blocks.append(*kinds)):
            ir.Operation.create("tfl.yield", operands=list(func.CallOp(function, list(caller.arguments)).results))
    for old, new in zip(loop.results, made.results, strict=False):
        old.replace_all_uses_with(new)
    loop.erase()


def _is_constant(value: Any) -> bool:
    return not isinstance(value.owner, ir.Block) and not len(value.owner.operands)
