"""Tensor programs as tasks, on JAX and XLA. docs/tensors.md is the manual.

While the plan is made, the build file's ops become ordinary tasks:

    ops, declare, handles    what a build file calls
    steps, stretches         the graph, and the part of it that a gradient or an export covers
    inference, isolation     the early check of shapes
    clusters, lowering       which steps share a task, and declaring those tasks

Those tasks, in `tasks`, trace, compile and run:

    program, widths, gradient, calls, sharding    evaluate steps on traced arrays
    stablehlo, literals, executables              the traced program, and its compiled form
    exports, agreement, tflite                    write it to a file, and check that file
    trees, files, checkpoints, config             nested values, files of arrays, and JAX's settings
"""

from ensue.errors import missing_extra

try:
    import jax  # noqa: F401  # Here, so that every task is forked from a process that has paid for the import.
except ImportError:
    raise missing_extra("tensor", "ensue.tensor") from None

from ensue.extension import add_lowering
from ensue.tensor.declare import call, export, grad, load, save, stop_gradient
from ensue.tensor.lowering import lower
from ensue.tensor.ops import Op, op

__all__ = ["Op", "call", "export", "grad", "load", "op", "save", "stop_gradient"]

add_lowering(lower)
