"""Tensor programs as tasks, on JAX and XLA. docs/tensors.md is the manual.

declare -> steps -> clusters -> lowering    the build file's ops become ordinary tasks, in the planning process
tasks -> program -> stablehlo, executables  those tasks trace, compile and run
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
