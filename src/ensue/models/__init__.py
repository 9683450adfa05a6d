"""The verbs of `ensue model`, as tasks. Each call declares work and returns its handle.

A model is a path or a handle that stands for one. So are samples, which may also be a handle that stands for an array
or a dict of arrays. Nothing here imports NumPy or a runtime: only a task that really runs pays for them.
"""

from ensue.models.options import ENDS, KERNELS, MODES
from ensue.models.verbs import compare, cut, inspect, quantize, run

__all__ = ["ENDS", "KERNELS", "MODES", "compare", "cut", "inspect", "quantize", "run"]
