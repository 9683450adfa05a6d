"""Traced programs as StableHLO: a normal form that only the computation decides."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import mlir
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

Exported = jax.export.Exported
_ANY_CUSTOM_CALL = (jax.export.DisabledSafetyCheck.custom_call("ALL"),)


@contextlib.contextmanager
def context() -> Iterator[None]:
    """Enter the MLIR context that reading or changing a module needs."""
    with make_ir_context() as made, ir.Location.unknown():
        made.enable_multithreading(False)  # a thread would not survive the fork of a task
        yield


def module_of(exported: Exported) -> Any:
    return ir.Module.parse(exported.mlir_module())


def with_module(exported: Exported, module: Any, **fields: Any) -> Exported:
    version = stablehlo.get_version_from_compatibility_requirement(stablehlo.StablehloCompatibilityRequirement.WEEK_4)
    data = mlir.serialize_portable_artifact(module, version, True)
    return dataclasses.replace(exported, mlir_module_serialized=data, **fields)


def with_signature(module: Any, inputs: Sequence[Any], outputs: Sequence[Any], **options: Any) -> Exported:
    """Give a bare module what `Exported.call` needs. The inputs and outputs have a shape and a dtype."""

    def stand_in(*_: Any) -> list[Any]:
        return [jax.lax.empty(one.shape, one.dtype) for one in outputs]  # type: ignore[no-untyped-call]

    with jax.enable_x64(True):
        shapes = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in inputs]  # type: ignore[no-untyped-call]
        return with_module(exported(stand_in, shapes, **options), module)


def nested(operation: Any) -> Iterator[Any]:
    """Yield the operations inside one, each after those inside it."""
    for region in operation.regions:
        for block in region.blocks:
            for child in list(block.operations):
                yield from nested(child.operation)
                yield child.operation


def _normalise(module: Any) -> None:
    """Take out locations, and the names of the module and of its private functions."""
    passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
    module.operation.attributes["sym_name"] = ir.StringAttr.get("program")
    functions = [one for one in module.body.operations if one.operation.name == "func.func"]
    names = {one.name.value: f"function{number}" for number, one in enumerate(functions) if one.name.value != "main"}
    if any(old in names.values() for old in names):  # as it is after an earlier pass
        names = {old: f"{new}_{len(names)}" for old, new in names.items()}
    for function in functions:
        old = function.name.value
        if old in names:
            new = names[old]
            ir.SymbolTable.replace_all_symbol_uses(old, new, module.operation)
            ir.SymbolTable.set_symbol_name(function, new)


def normalised(exported: Exported) -> Exported:
    with context():
        module = module_of(exported)
        _normalise(module)
        return with_module(exported, module, fun_name="program", _get_vjp=lambda _: normalised(exported.vjp()))


def text_of(exported: Exported, inputs: Sequence[str] = ()) -> str:
    """Return the normal form as text, with the names of its inputs."""
    with context():
        module = module_of(exported)
        _normalise(module)
        if inputs:
            main: Any = ir.SymbolTable(module.operation)["main"]
            main.arg_attrs = [ir.DictAttr.get({"jax.arg_info": ir.StringAttr.get(name)}) for name in inputs]
        return str(module.operation.get_asm())


def exported(function: Callable[..., Any], arguments: Sequence[Any], **options: Any) -> Exported:
    """Trace a function. Inputs that it does not use stay in its signature."""
    jitted = jax.jit(function, keep_unused=True)
    return jax.export.export(jitted, disabled_checks=_ANY_CUSTOM_CALL, **options)(*arguments)
