"""Function-level fingerprints of the project's code.

`fingerprinter` is not imported here: every process that runs a task needs `Modules`, and few need `ast` and `dis`.
"""

from ensue.fingerprint.code.modules import Modules, resolve

__all__ = ["Modules", "resolve"]
