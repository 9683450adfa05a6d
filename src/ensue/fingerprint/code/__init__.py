"""Function-level fingerprints of the project's code."""

from __future__ import annotations

from ensue.fingerprint.code.modules import Modules, resolve

__all__ = ["Code", "Fingerprinter", "Modules", "resolve"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ensue.fingerprint.code.fingerprinter import Code, Fingerprinter
else:

    def __getattr__(name):
        # Every process that runs a task needs `Modules`; few need `ast` and `dis`.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ensue.fingerprint.code import fingerprinter

        return getattr(fingerprinter, name)
