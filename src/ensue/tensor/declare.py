"""The functions that declare a tensor program, apart from `op`. `lowering` gives them their meaning."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import jax

from ensue import Handle, extension
from ensue.errors import EnsueError, Mistake
from ensue.extension import Output, Traits
from ensue.tensor import files, trees
from ensue.tensor.handles import Kind, TensorHandle
from ensue.tensor.ops import OpHandle, op

File = str | os.PathLike[str] | Handle


def _declared(kind: Kind, **arguments: Any) -> TensorHandle:
    return TensorHandle(kind, arguments, Traits(label=kind.value))


def _source(file: Any, word: str) -> Path | Handle:
    if isinstance(file, Handle):
        return file
    if not isinstance(file, str | os.PathLike):
        raise Mistake(f"tensor.{word} takes a path, or the handle of a task that makes one, not {file!r}")
    return Path(file)


def _target(to: Any, word: str) -> Output:
    if not isinstance(to, Output) or to.folder:
        raise Mistake(f"tensor.{word} writes to {to!r}, which must be marked as a file that it makes: out(path)")
    return to


def _handles(tree: Any, what: str) -> Any:
    found = trees.leaves(tree, lambda _: True).values()
    for leaf in found:
        if not isinstance(leaf, Handle):
            raise Mistake(
                f"{what} must be made of handles, not of a {type(leaf).__name__}; pass it through an op first"
            )
    if not found:
        raise Mistake(f"{what} is empty; give at least one handle")
    return tree


def load(file: File, like: Any = None) -> Handle:
    """Stand for the array in a `.npy` file, or the dict of arrays in a `.npz` or `.safetensors` file.

    With `like`, a tree or a handle that gives one, stand for that tree with the file's arrays in place of its own.
    """
    if like is not None:
        arguments = {"file": load(file), "like": like}
        return TensorHandle(Kind.RESTORE, arguments, Traits(label="restore")).options(default=False)
    source = _source(file, "load")
    if isinstance(source, Handle):
        declared = extension.declaration_of(source)
        is_save = isinstance(source, TensorHandle) and source.kind is Kind.SAVE
        if not (declared.stands_for_outputs or is_save) or len(declared.outputs) != 1:
            # Which file it is will only be known when the task has run.
            hidden = Traits(hidden=True, label="load")
            return OpHandle(Kind.HOST, opened, {"file": source}, hidden).options(default=False)
        source = declared.outputs[0]
    files.suffix_of(source)
    return _declared(Kind.LOAD, file=source).options(default=False)


def save(value: Any, to: Output) -> Handle:
    """Write an array to `.npy`, or a tree of arrays to `.npz` or `.safetensors`. Stands for the file."""
    files.suffix_of(_target(to, "save"))
    return _declared(Kind.SAVE, to=to, value=value)


def grad(hs: Any, wrt: Any, upstream: Any = None) -> Handle:
    """Stand for the gradient of the sum of `hs`, or of their products with `upstream`. It is nested like `wrt`."""
    of = _handles(hs, "what tensor.grad differentiates")
    handle = _declared(Kind.GRAD, wrt=_handles(wrt, "wrt"), of=of, upstream=upstream)
    if type(wrt) in (list, tuple):
        handle.length = len(wrt)
    return handle


def export(
    fetches: Any, feeds: dict[str, Any], to: Output, batch: bool | list[str] = False, tolerance: float = 1e-4
) -> Handle:
    """Write the program between `feeds` and `fetches`; whatever else it reads is frozen into it. Stands for the file.

    The suffix chooses the format: `.tflite`, `.mlir`, or else a JAX export. With `batch`, the first axis of every feed,
    or of those named, may have any length. The file is run against JAX first, and refused if a result's relative error
    is above `tolerance`.
    """
    if not isinstance(feeds, dict) or not all(isinstance(name, str) and name.isidentifier() for name in feeds):
        raise Mistake(f"feeds is {feeds!r}, but must be a dict from plain names to handles, such as {{'x': x}}")
    if not all(isinstance(one, Handle) for one in feeds.values()):
        raise Mistake("each of the feeds must be one handle, such as that of tensor.load or of an op")
    batched = batch
    if isinstance(batch, bool):
        batched = list(feeds) if batch else []
    if not isinstance(batched, list | tuple) or not all(name in feeds for name in batched):
        raise Mistake(f"batch is {batch!r}, but must be True or a list of the feeds' names: {', '.join(feeds)}")
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not tolerance > 0:
        raise Mistake(f"tolerance is {tolerance!r}, but must be a number above 0, such as 0.001")
    of = _handles(fetches, "what tensor.export writes")
    return _declared(
        Kind.EXPORT, to=_target(to, "export"), of=of, feeds=feeds, batch=list(batched), tolerance=float(tolerance)
    )


def call(file: File, *arrays: Any) -> Handle:
    """Run StableHLO text or a JAX export on arrays, given in the order of its feeds."""
    return _declared(Kind.CALL, file=content(_source(file, "call")), arrays=arrays)


@op
def stopped(value: Any) -> Any:
    return trees.mapped(lambda _, x: jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, value)


@op(host=True)
def opened(file: Any) -> Any:
    return files.read(Path(file)) if isinstance(file, str | os.PathLike) else file


def _content(file: Any) -> bytes:
    if not isinstance(file, str | os.PathLike):
        raise EnsueError(f"tensor.call takes a file, but the task gave a {type(file).__name__}; return a Path")
    return Path(file).read_bytes()


content = extension.task_function(_content, Traits(hidden=True, label="program file"), default=False)


@op
def picked(whole: Any, key: Any) -> Any:
    return extension.part.__wrapped__(whole, key)


def stop_gradient(value: Any) -> Handle:
    """Stand for the same value, through which no gradient passes."""
    hidden = Traits(hidden=True, label="stop_gradient")
    return OpHandle(Kind.STOP, stopped, {"value": value}, hidden).options(default=False)
