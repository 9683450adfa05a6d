"""`tensor.call`: runs StableHLO text, or a JAX export, as a step of another program."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.export import Exported
from jax.extend import mlir
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ensue.errors import EnsueError
from ensue.tensor import trees
from ensue.tensor.program import NotYet, shapes_only
from ensue.tensor.stablehlo import context, with_signature

_SPELLINGS = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_STEMS = {"bf": "bfloat", "ui": "uint", "si": "int", "f": "float", "i": "int"}


class Call(NamedTuple):
    """The first input is the content of a file that holds a program, and the others are what it is called with."""

    arrays: Any  # with Slots
    label: str = "call"

    def named(self, inputs: Sequence[Any]) -> Any:
        return {"arrays": trees.resolved(self.arrays, inputs)}

    def __call__(self, inputs: Sequence[Any]) -> Any:
        given = self.named(inputs)["arrays"]
        given = trees.mapped(lambda _, leaf: jnp.asarray(leaf) if type(leaf) in (bool, int, float) else leaf, given)
        arrays = jax.tree.leaves(trees.plain(given))
        exported = _loaded(inputs[0], arrays)
        if not isinstance(exported, Exported):
            with jax.enable_x64(True):
                return exported(*arrays)
        if len(arrays) != len(exported.in_avals):
            wanted = ", ".join(str(trees.Shape(one.shape, one.dtype)) for one in exported.in_avals)
            raise EnsueError(f"the program takes ({wanted}); pass as many arrays")
        structure: Any = exported.in_tree
        args, kwargs = structure.unflatten(arrays)
        with jax.enable_x64(trees.is_wide([arrays, [trees.Shape((), one.dtype) for one in exported.out_avals]])):
            return exported.call(*args, **kwargs)  # type: ignore[no-untyped-call]


def _loaded(content: bytes, arrays: list[Any]) -> Exported | Callable[..., Any]:
    """Tell the format from the first bytes: a JAX export is a flatbuffer, and StableHLO is text or MLIR bytecode."""
    if content[4:8] == b"TFL3":
        raise EnsueError("the file is a .tflite model; run it with ensue.models.run, or export .mlir or .jax")
    if b"\0" in content[:8] and not content.startswith(b"ML\xefR"):
        try:
            return jax.export.deserialize(bytearray(content))
        except Exception:
            raise EnsueError("the file is neither StableHLO nor a JAX export that this JAX can read") from None
    with context():
        try:
            module = ir.Module.parse(content.removeprefix(b"\xef\xbb\xbf"))
            main: Any = ir.SymbolTable(module.operation)["main"]
        except ir.MLIRError as error:
            raise EnsueError(f"the file is not valid StableHLO: {' '.join(str(error).split())[:300]}") from None
        except KeyError:
            raise EnsueError("the file has no function @main; rename the one to run") from None
        return _wrapped(module, main, arrays)


def _wrapped(module: Any, main: Any, arrays: list[Any]) -> Callable[..., Any]:
    """Return a function that calls a bare module. Unknown lengths are settled by the arrays."""
    if len(arrays) != len(main.type.inputs):
        raise EnsueError(f"the program takes ({', '.join(map(str, main.type.inputs))}); pass as many arrays")
    inputs = [_shape_of(kind) for kind in main.type.inputs]
    for number, (wanted, array) in enumerate(zip(inputs, arrays, strict=True)):
        lengths = itertools.zip_longest(wanted.shape, array.shape, fillvalue=-1)
        fits = all(want == have or (want is None and have != -1) for want, have in lengths)
        if not fits or array.dtype != wanted.dtype:
            raise EnsueError(f"the program wants {wanted} as array {number}; pass that, or export it with batch=True")
    actual = [trees.Shape(array.shape, wanted.dtype) for wanted, array in zip(inputs, arrays, strict=True)]
    if actual != inputs:
        if shapes_only.get():
            raise NotYet
        module, main = _specialised(module, main, actual)
    outputs = [_shape_of(kind) for kind in main.type.results]

    if shapes_only.get():
        return lambda *_: _as_result([jnp.zeros(*one) for one in outputs])
    anywhere = (jax.export.DisabledSafetyCheck.platform(),)
    exported = with_signature(module, actual, outputs, platforms=["cpu"])
    exported = dataclasses.replace(exported, disabled_safety_checks=anywhere, _get_vjp=_no_gradient)
    return lambda *arrays: _as_result(exported.call(*arrays))  # type: ignore[no-untyped-call]


def _as_result(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _no_gradient(_: Exported) -> Exported:
    raise ValueError("StableHLO text has no gradient; export it as .jax instead.")


def _specialised(module: Any, main: Any, shapes: list[trees.Shape]) -> tuple[Any, Any]:
    """Return a module, and its main function, with these shapes in place of its unknown lengths."""
    if not all(type(length) is int for one in shapes for length in one.shape):
        raise EnsueError("StableHLO text cannot be called with an unknown batch size; call a .jax export instead")
    kinds = [
        ir.RankedTensorType.get(one.shape, kind.element_type)
        for one, kind in zip(shapes, main.type.inputs, strict=True)
    ]
    block = main.body.blocks[0]
    with ir.InsertionPoint.at_block_begin(block):
        for argument, kind in zip(block.arguments, kinds, strict=True):
            general = argument.type
            argument.set_type(kind)
            cast = stablehlo.ConvertOp(general, argument)
            argument.replace_all_uses_except(cast.result, cast.operation)
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(kinds, main.type.results))
    refine = functools.partial(
        mlir.refine_polymorphic_shapes, enable_shape_assertions=True, validate_static_shapes=True
    )
    module = ir.Module.parse(refine(module.operation.get_asm().encode()))
    return module, ir.SymbolTable(module.operation)["main"]


def _shape_of(kind: Any) -> trees.Shape:
    """Return the shape of an MLIR tensor type, with None for an unknown length."""
    spelling = str(kind.element_type)
    stem = spelling.rstrip("0123456789")
    name = _SPELLINGS.get(spelling) or _STEMS.get(stem, stem) + spelling.removeprefix(stem)
    return trees.Shape(tuple(None if length < 0 else length for length in kind.shape), jnp.dtype(name))
