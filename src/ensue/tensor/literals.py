"""Moves a program's scalar constants out into inputs, so that programs which differ only in them are compiled once.

A Python number reaches an op as a number, since the op may use it as a length or in an `if`. What the op computes from
it ends up as constants in the StableHLO. Any constant can be an input without changing the meaning, so there is no need
to know which came from the number.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.extend.mlir.dialects import stablehlo as hlo

from ensue.tensor import stablehlo

_DTYPES = {"f32": "float32", "f64": "float64", "f16": "float16", "bf16": "bfloat16", "i32": "int32", "i64": "int64"}
_DTYPES |= {"ui32": "uint32", "ui64": "uint64"}
_CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_PASS_ON = ("stablehlo.broadcast_in_dim", "stablehlo.convert")
# XLA compiles these better, or only, when it sees their constants.
_NEED_CONSTANTS = frozenset(
    f"stablehlo.{name}" for name in ("reduce", "reduce_window", "select_and_scatter", "pad", "custom_call", "composite")
)


def lifted(exported: stablehlo.Exported) -> tuple[stablehlo.Exported, list[Any]]:
    """Return a program in normal form with more inputs, and the scalars to pass after the others."""
    if exported.nr_devices > 1:
        return exported, []  # Its signature holds the layout of each input.
    with stablehlo.context():
        module = stablehlo.module_of(exported)
        functions: list[Any] = [one for one in module.body.operations if isinstance(one, func.FuncOp)]
        main: Any = ir.SymbolTable(module.operation)["main"]
        for operation in _operations(main.operation):
            if operation.name == "stablehlo.slice" and _is_input(operation.operands[0], main):
                _make_slice_dynamic(operation)
        scalars = _Scalars({function.name.value: function for function in functions})
        values = [_value_of(attribute) for attribute in scalars.lift(main)]
        if not values:
            return exported, []
        inputs = [*exported.in_avals, *values]
        return stablehlo.with_signature(module, inputs, exported.out_avals), values


def _operations(parent: Any) -> list[Any]:
    """Return the operations of a function, and of its loops and branches."""
    found = []
    for region in parent.regions:
        for block in region.blocks:
            for child in block.operations:
                found.append(child.operation)
                if child.operation.name in _CONTROL_FLOW:
                    found += _operations(child.operation)
    return found


def _fixed_functions(functions: dict[str, Any], chosen: set[str]) -> set[str]:
    """Return the functions that take no more arguments: the chosen, those that a sort or the like calls, and theirs."""
    waiting = list(chosen)
    for function in functions.values():
        plain = set(_operations(function.operation))
        for operation in stablehlo.nested(function.operation):
            if operation.name != "func.call" or operation not in plain:
                waiting += _referred_to(operation)
    fixed = set()
    while waiting:
        name = waiting.pop()
        if name not in fixed:
            fixed.add(name)
            waiting += [one for inner in stablehlo.nested(functions[name].operation) for one in _referred_to(inner)]
    return fixed


def _referred_to(operation: Any) -> list[str]:
    attributes = operation.attributes
    names = [attributes[key].value for key in ("callee", "decomposition") if key in attributes]
    if "called_computations" in attributes:
        names += [one.value for one in attributes["called_computations"]]
    return names


def _is_input(value: Any, main: Any) -> bool:
    """Tell whether a value is one of the program's inputs, perhaps in another dtype."""
    if isinstance(value.owner, ir.Block):
        return value in list(main.arguments)
    return value.owner.operation.name == "stablehlo.convert" and _is_input(value.owner.operands[0], main)


def _make_slice_dynamic(operation: Any) -> None:
    """`batches[i]` has its index in an attribute. This gives it a constant, which can then be lifted."""
    if set(operation.attributes["strides"]) != {1}:
        return
    with ir.InsertionPoint(operation):
        index_type = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
        starts = []
        for start in operation.attributes["start_indices"]:
            value = ir.DenseElementsAttr.get_splat(index_type, ir.IntegerAttr.get(index_type.element_type, start))
            starts.append(hlo.constant(value))
        sizes = ir.DenseI64ArrayAttr.get(operation.result.type.shape)
        operation.result.replace_all_uses_with(hlo.dynamic_slice(operation.operands[0], starts, sizes))
    operation.erase()


class _Scalars:
    """Gives each function an argument for each distinct scalar that it, or a function that it calls, holds."""

    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions
        # `%` and `//` are functions that guard their divisor, which stays a constant only if all of theirs do.
        self._dividing = {
            name
            for name, function in functions.items()
            if name != "main" and any(map(_divides_integers, _operations(function.operation)))
        }
        self._added: dict[str, list[Any]] = {name: [] for name in _fixed_functions(functions, self._dividing)}

    def lift(self, function: Any) -> list[Any]:
        """Return the values that callers must now add, as attributes."""
        name = function.name.value
        if name in self._added:
            return self._added[name]
        block = function.body.blocks[0]
        arguments: dict[Any, Any] = {}

        def argument_for(value: Any) -> Any:
            if value not in arguments:
                arguments[value] = block.add_argument(value.type, ir.Location.unknown())
            return arguments[value]

        for operation in _operations(function.operation):
            if operation.name == "func.call":
                added = self.lift(self._functions[operation.attributes["callee"].value])
                _add_operands(operation, [argument_for(value) for value in added])
            elif _is_scalar_constant(operation):
                uses = [use for use in operation.result.uses if not self._needs_constant(use)]
                for user, number in [(use.owner, use.operand_number) for use in uses]:
                    user.operands[number] = argument_for(operation.attributes["value"])
                if not list(operation.result.uses):
                    operation.erase()
        inputs = [argument.type for argument in block.arguments]
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, function.type.results))
        if "arg_attrs" in function.attributes:
            function.arg_attrs = [*function.arg_attrs, *(ir.DictAttr.get({}) for _ in arguments)]
        self._added[name] = list(arguments)
        return self._added[name]

    def _needs_constant(self, use: Any) -> bool:
        """Tell whether a use of a scalar leads to an operation that must see it as a constant."""
        user, number = use.owner.operation, use.operand_number
        if not _reads_outer_values(user):
            return True
        if user.name == "func.call":
            callee = user.attributes["callee"].value
            return callee in self._dividing or any(
                map(self._needs_constant, self._functions[callee].arguments[number].uses)
            )
        if user.name in _PASS_ON:
            return any(map(self._needs_constant, user.result.uses))
        # With a known exponent or integer divisor, XLA's code is ten to thirty times faster.
        if user.name == "stablehlo.power" or _divides_integers(user):
            return bool(number == 1)
        return user.name in _NEED_CONSTANTS


def _divides_integers(operation: Any) -> bool:
    divides = operation.name in ("stablehlo.divide", "stablehlo.remainder")
    return divides and isinstance(operation.result.type.element_type, ir.IntegerType)


def _reads_outer_values(operation: Any) -> bool:
    """Tell whether an operation may use its function's arguments. One in the comparison of a sort may not."""
    parent = operation.parent
    while parent.name in _CONTROL_FLOW:
        parent = parent.parent
    return bool(parent.name == "func.func")


def _is_scalar_constant(operation: Any) -> bool:
    if operation.name != "stablehlo.constant":
        return False
    return operation.result.type.rank == 0 and str(operation.result.type.element_type) in _DTYPES


def _add_operands(call: Any, more: list[Any]) -> None:
    results = [result.type for result in call.results]
    attributes = {"callee": call.attributes["callee"]}
    new = ir.Operation.create("func.call", results, [*call.operands, *more], attributes, ip=ir.InsertionPoint(call))
    for old, result in zip(call.results, new.results, strict=True):
        old.replace_all_uses_with(result)
    call.erase()


def _value_of(attribute: Any) -> Any:
    dtype = jnp.dtype(_DTYPES[str(attribute.type.element_type)])
    return np.array(attribute.get_splat_value().value).astype(dtype)
