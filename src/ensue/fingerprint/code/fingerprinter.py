"""The fingerprint of a function: a digest for each thing that it reaches. docs/code.md says what that is."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType

from ensue.fingerprint.code.effects import Effects
from ensue.fingerprint.code.modules import Modules
from ensue.fingerprint.code.nodes import Code, Node, gather
from ensue.fingerprint.code.scopes import Scopes, qualname_of

__all__ = ["Code", "Fingerprinter"]


class Fingerprinter:
    """Make one when the build file has run. It imports nothing, and takes objects not to change while it lives."""

    def __init__(self, modules: Modules, unseeded: Sequence[object] = ()) -> None:
        """`unseeded` are the random generators that each task seeds afresh, so that their states do not count."""
        self._scopes = Scopes(modules, unseeded)
        self._effects = Effects(self._scopes)
        self._common: list[Node] | None = None
        self._known: dict[Node, Code] = {}

    def of(self, subject: object) -> Code:
        """`subject` is a class, or anything that can be called."""
        entry = self._entry(subject)
        if entry not in self._known:
            if self._common is None:
                self._common = self._effects.for_every_task()
            self._known[entry] = gather(entry, self._common)
        return self._known[entry]

    def _entry(self, subject: object) -> Node:
        reach = self._effects.reach
        if isinstance(subject, FunctionType | type) and not self._scopes.library_name(subject):
            return reach.node_of(subject)

        def fill(node: Node) -> None:
            if reach.value(node, None, subject).opaque:  # Any module may have made it.
                node.edges += map(reach.whole, self._scopes.loaded)

        return reach.graph.node("entry", f"callable {qualname_of(subject)}", fill, subject)
