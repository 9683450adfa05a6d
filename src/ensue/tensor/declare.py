"""The words of a tensor program, apart from `op`. They only declare: `lowering` gives them their meaning."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import jax

from ensue.errors import EnsueError, Mistake
from ensue.graph import builtin
from ensue.graph.arguments import Output
from ensue.graph.function import Task
from ensue.graph.handle import Handle
from ensue.tensor import files, trees
from ensue.tensor.node import Node
from ensue.tensor.ops import Op, op

File = str | os.PathLike[str] | Handle


def _declared(kind: str, **given: Any) -> Node:
    made = Node(kind, builtin.gather, given)
    made.settings["label"] = kind
    return made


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


def load(file: File) -> Handle:
    """Stand for the array in a `.npy` file, or the dict of arrays in a `.npz` or `.safetensors` file."""
    source = _source(file, "load")
    if isinstance(source, Handle):
        stands_for_file = source.arguments.command or source.settings.get("void") or source.label == "save"
        if not stands_for_file or len(source.arguments.outputs) != 1:
            return _word("op", opened, "load", file=source)
        source = Path(source.arguments.outputs[0][1])
    files.suffix_of(source)
    return _declared("load", file=source).options(default=False)


def save(value: Any, to: Output) -> Handle:
    """Write an array to `.npy`, or a tree of arrays to `.npz` or `.safetensors`. Stands for the file."""
    files.suffix_of(_target(to, "save"))
    return _declared("save", to=to, value=value)


def grad(hs: Any, wrt: Any, upstream: Any = None) -> Handle:
    """Stand for the gradient of the sum of `hs`, or of their products with `upstream`. It is nested like `wrt`."""
    of = _handles(hs, "what tensor.grad differentiates")
    return _declared("grad", wrt=_handles(wrt, "wrt"), of=of, upstream=upstream)


def export(fetches: Any, feeds: dict[str, Any], to: Output, batch: bool | list[str] = False) -> Handle:
    """Write the program between `feeds` and `fetches`; whatever else it reads is frozen into it. Stands for the file.

    The suffix chooses the format: `.tflite`, `.mlir`, or else a JAX export. With `batch`, the first axis of every feed,
    or of those named, may have any length.
    """
    if not isinstance(feeds, dict) or not all(isinstance(name, str) and name.isidentifier() for name in feeds):
        raise Mistake(f"feeds is {feeds!r}, but must be a dict from plain names to handles, such as {{'x': x}}")
    if not all(isinstance(one, Handle) for one in feeds.values()):
        raise Mistake("each of the feeds must be one handle, such as that of tensor.load or of an op")
    batched = list(feeds) * batch if isinstance(batch, bool) else batch
    if not isinstance(batched, list | tuple) or not all(name in feeds for name in batched):
        raise Mistake(f"batch is {batch!r}, but must be True or a list of the feeds' names: {', '.join(feeds)}")
    of = _handles(fetches, "what tensor.export writes")
    return _declared("export", to=_target(to, "export"), of=of, feeds=feeds, batch=list(batched))


def call(file: File, *arrays: Any) -> Handle:
    """Run StableHLO text or a JAX export on arrays, given in the order of its feeds."""
    return _declared("call", file=content(_source(file, "call")), arrays=arrays)


def _word(kind: str, word: Op, label: str, **given: Any) -> Node:
    made = Node(kind, word.task, given, word)
    made.settings.update(label=label, hidden=True, default=False)
    return made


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


content = Task(_content, {"hidden": True, "default": False, "label": "program file"})


@op
def picked(whole: Any, key: Any) -> Any:
    return builtin.part.__wrapped__(whole, key)


def stop_gradient(value: Any) -> Handle:
    """Stand for the same value, through which no gradient passes."""
    return _word("stop", stopped, "stop_gradient", value=value)


def part(whole: Handle, key: Any) -> Handle:
    return _word(
        "part", picked, f"{whole.label[:60]}[{key.label if isinstance(key, Handle) else key!r}]", whole=whole, key=key
    )
