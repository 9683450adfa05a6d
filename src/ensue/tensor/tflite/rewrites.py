"""Prepares StableHLO for LiteRT's converter: replaces the operations that it gets wrong, and names the layers."""

from __future__ import annotations

import re
from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo as hlo

from ensue.tensor import stablehlo


def prepared(exported: stablehlo.Exported) -> str:
    """Return a program's text, in which the only locations are the names of layers."""
    with stablehlo.context():
        module = stablehlo.module_of(exported)
        symbols = ir.SymbolTable(module.operation)
        for function in module.body.operations:
            function.location = ir.Location.unknown()
            for operation in stablehlo.nested(function.operation):
                operation.location = _location(_layer_name(operation.location))
            for argument in function.arguments:
                argument.set_location(ir.Location.unknown())
        _inline_calls(symbols["main"], symbols)
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
        for operation in list(stablehlo.nested(module.operation)):
            if operation.name in _REWRITES:
                with ir.InsertionPoint(operation), operation.location:
                    replacement = _REWRITES[operation.name](operation)
                if replacement is not None:
                    operation.result.replace_all_uses_with(replacement)
                    operation.erase()
        return str(module.operation.get_asm(enable_debug_info=True))


def _layer_name(location: Any) -> str:
    """Return the scopes around an operation, the first of which is its op, and the name of its primitive."""
    scopes = location.name_str.split("/") if isinstance(location, ir.NameLoc) else []
    return "/".join(scope for scope in scopes if not re.fullmatch(r"jit\(.*\)", scope))


def _location(*names: str) -> Any:
    name = "/".join(filter(None, names))
    return ir.Location.name(name) if name else ir.Location.unknown()


def _inline_calls(function: Any, symbols: Any) -> None:
    """A function such as `relu` is shared by the ops that call it. Each call gets a copy, named after its own op."""
    for call in [one for one in stablehlo.nested(function.operation) if one.name == "func.call"]:
        copy = symbols[call.attributes["callee"].value].operation.clone(ip=False)
        _inline_calls(copy, symbols)
        for operation in stablehlo.nested(copy.operation):
            operation.location = _location(_layer_name(call.location), _layer_name(operation.location))
        for argument, operand in zip(copy.arguments, call.operands, strict=True):
            argument.replace_all_uses_with(operand)
        *body, end = copy.body.blocks[0].operations
        for operation in body:
            operation.move_before(call)
        for result, returned in zip(call.results, end.operands, strict=True):
            result.replace_all_uses_with(returned)
        call.erase()
        copy.erase()


def _remainder(operation: Any) -> Any:
    """The converter makes it FLOOR_MOD, whose result has the sign of the divisor, and not that of the dividend."""
    dividend, divisor = operation.operands
    if isinstance(dividend.type.element_type, ir.IntegerType):
        return hlo.subtract(dividend, hlo.multiply(hlo.divide(dividend, divisor), divisor))
    return hlo.multiply(hlo.sign(dividend), hlo.remainder(hlo.abs(dividend), hlo.abs(divisor)))


def _cube_root(operation: Any) -> Any:
    """The converter makes it a power, which is NaN for a negative number."""
    (value,) = operation.operands
    return hlo.multiply(hlo.sign(value), hlo.cbrt(hlo.abs(value)))


def _round_away_from_zero(operation: Any) -> Any:
    """LiteRT rounds only to even. Floor division of floats needs this kind."""
    (value,) = operation.operands
    size = hlo.abs(value)
    whole = hlo.floor(size)
    fraction = hlo.subtract(size, whole)
    rounded = hlo.multiply(hlo.sign(value), hlo.add(whole, hlo.floor(hlo.add(fraction, fraction))))
    return hlo.select(hlo.compare(size, whole, hlo.ComparisonDirectionAttr.get("EQ")), value, rounded)


def _convolution(operation: Any) -> Any:
    """The converter takes a transposed convolution to have SAME or VALID padding, whatever it has.

    One that LiteRT has a kernel for gets VALID padding, and its result is cropped. For any other, the zeros go into
    the input, and a plain convolution follows.
    """
    view = operation.opview
    dilations = list(view.lhs_dilation or [])
    if all(dilation == 1 for dilation in dilations):
        return None
    axes = hlo.ConvDimensionNumbers(view.dimension_numbers)
    amounts = list(view.padding) if view.padding else [0] * 2 * len(dilations)
    before, after = amounts[::2], amounts[1::2]
    windows = [view.rhs.type.shape[axis] for axis in axes.kernel_spatial_dimensions]
    is_simple = {*(view.window_strides or []), *(view.rhs_dilation or []), view.feature_group_count.value} == {1}
    covers = all(window >= dilation for window, dilation in zip(windows, dilations, strict=True))
    none = [0] * len(dilations)
    if len(dilations) != 2 or not is_simple or not covers:
        gaps = [dilation - 1 for dilation in dilations]
        spread = _padded(view.lhs, axes.input_spatial_dimensions, before, after, gaps)
        return _convolved(view, spread, view.result.type, none, [1] * len(dilations))
    valid = [window - 1 for window in windows]
    more_before = [amount - had for amount, had in zip(before, valid, strict=True)]
    more_after = [amount - had for amount, had in zip(after, valid, strict=True)]
    shape = list(view.result.type.shape)
    for axis, first, last in zip(axes.output_spatial_dimensions, more_before, more_after, strict=True):
        shape[axis] -= first + last
    whole = _convolved(view, view.lhs, ir.RankedTensorType.get(shape, view.result.type.element_type), valid, dilations)
    return _padded(whole, axes.output_spatial_dimensions, more_before, more_after, none)


def _convolved(view: Any, value: Any, result: Any, padding: list[int], dilations: list[int]) -> Any:
    """Repeat a convolution on another input, with the same padding on both sides of each axis."""
    attributes = {name: view.attributes[name] for name in view.attributes}
    attributes["padding"] = ir.Attribute.parse(f"dense<{[[n, n] for n in padding]}> : tensor<{len(padding)}x2xi64>")
    attributes["lhs_dilation"] = ir.DenseI64ArrayAttr.get(dilations)
    return ir.Operation.create("stablehlo.convolution", [result], [value, view.rhs], attributes).result


def _padded(value: Any, axes: list[int], before: list[int], after: list[int], between: list[int]) -> Any:
    """Add zeros along some axes. A negative amount crops."""

    def for_all_axes(amounts: list[int]) -> Any:
        by_axis = dict(zip(axes, amounts, strict=True))
        return ir.DenseI64ArrayAttr.get([by_axis.get(axis, 0) for axis in range(value.type.rank)])

    element = value.type.element_type
    zero = "0" if isinstance(element, ir.IntegerType) else "0.0"
    filler = hlo.constant(ir.Attribute.parse(f"dense<{zero}> : tensor<{element}>"))
    return hlo.pad(value, filler, for_all_axes(before), for_all_axes(after), for_all_axes(between))


_REWRITES = {
    "stablehlo.remainder": _remainder,
    "stablehlo.cbrt": _cube_root,
    "stablehlo.round_nearest_afz": _round_away_from_zero,
    "stablehlo.convolution": _convolution,
}
