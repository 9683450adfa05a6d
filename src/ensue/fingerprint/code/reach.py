"""Build the graph: what each function, class, global and module holds and uses."""

from __future__ import annotations

import builtins
import sys
import types
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from ensue.fingerprint.code import definitions, late, reflection, syntax
from ensue.fingerprint.code.bytecode import Chain, Import, Summary, summarise
from ensue.fingerprint.code.modules import MAIN
from ensue.fingerprint.code.nodes import Graph, Node
from ensue.fingerprint.code.objects import WRAPPED, Walk, is_ours, is_plain_wrapper
from ensue.fingerprint.code.scopes import MISSING, Origin, Scope, Scopes, attribute, namespace_of, qualname_of

_MACHINERY = {"__builtins__", "__cached__", "__doc__", "__file__", "__loader__", "__path__", "__spec__"}
_MACHINERY |= {"__annotations__", "__annotate__", "__conditional_annotations__", "__warningregistry__"}
_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # From Python 3.15, a global that `lazy import` has bound.
_MAX_CHAIN = 32  # Ends any cycle of aliases. A shorter chain reaches more, never less.
_NONE: frozenset[str] = frozenset()


class Reach:
    """Makes and fills the nodes. `Effects` adds what happened at import."""

    def __init__(self, scopes: Scopes, on_import: Callable[[Node, Scope], None], on_opaque: Callable[[Node], None]):
        self.scopes = scopes
        self.graph = Graph()
        self._on_import = on_import  # Links what importing a loaded module did.
        self._on_opaque = on_opaque  # Links what else may have shaped an object that has no digest.
        self._summaries: dict[int, tuple[Summary, CodeType]] = {}
        self._shared: dict[tuple[Scope, str], Node] = {}

    def node_of(self, value: Any) -> Node:
        """Return the node of a function, a class or a project module."""
        if namespace_of(value):
            return self.whole(self.scopes.of(namespace_of(value)))
        if type(value) is FunctionType:
            name = f"function {value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
            return self.graph.node("function", name, partial(self._function, value), value)
        name = f"class {attribute(value, '__module__')}.{attribute(value, '__qualname__')}"
        return self.graph.node("class", name, partial(self._class, value), value)

    def whole(self, scope: Scope) -> Node:
        return self.graph.node("whole", f"module {scope.name}", partial(self._whole, scope), scope)

    def value(self, node: Node, scope: Scope | None, value: object, names: frozenset[str] = _NONE) -> Walk:
        walk = Walk(self.scopes, self.node_of, node, names)
        walk.add(value)
        for found in walk.wrappers:  # The code that unwraps a task may not be the code that names it.
            name = f"task {qualname_of(found)}"
            node.extras.append((WRAPPED, self.graph.node("unwrapped", name, partial(self._unwrapped, found), found)))
        if walk.in_library:
            node.edges += map(self._annotations, walk.functions)
        if walk.opaque:
            node.sees_import = node.sees_params = True
            self._on_opaque(node)
            if scope is not None:
                node.link(self.whole(scope))
        return walk

    def code(self, node: Node, scope: Scope, summary: Summary, chains: Iterable[Chain] | None = None) -> None:
        """Link what code uses; of its globals, only `chains` if they are given."""
        node.names |= summary.names
        for chain in summary.globals if chains is None else chains:
            self.follow(node, scope, scope, chain, summary.names)
        self._words(node, scope, reflection.evaluated(summary))
        if not summary.understood:
            self._widen(node, scope, (reflection.OWN, reflection.ANY))
        self._widen(node, scope, reflection.of_names(summary.names))
        for entry in summary.imports:
            self._import(node, scope, entry)
            uses = [chain[1:] for chain in summary.locals if chain[0] == entry.alias and entry.kind == "local"]
            for rest in [()] if entry.kind == "unseen" else uses:
                self.through(node, scope, scope, entry, rest, summary.names)

    def follow(self, node: Node, user: Scope, scope: Scope, chain: Chain, names: frozenset[str]) -> None:
        """Link what `chain` leads to among the globals of `scope`, for code that lives in `user`."""
        if not chain or chain[0] in ("__dict__", "__getattribute__", "__setattr__"):
            node.link(self.whole(scope))
            return
        self._loading(node, scope)
        if scope.namespace is None:
            key = ("late", chain, user, names)
            fill = partial(self._late_name, user, scope, chain, names)
            node.link(self.graph.node(key, f"{_kind(scope, chain[0])} {scope.name}.{chain[0]}", fill, scope))
            return
        name, rest = chain[0], chain[1:]
        value = scope.namespace.get(name, MISSING)
        node.note(name)
        if value is MISSING:
            if hasattr(builtins, name):
                self._widen(node, user, reflection.of_library(("builtins", name)))
            self._absent(node, user, scope, chain, names)
        elif namespace_of(value):
            self._from_module(node, user, value, rest, names)
        elif self.scopes.is_project_function(value):
            node.link(self.node_of(value))
        elif type(value) is _LAZY_IMPORT:
            for entry in scope.imports.get(name, ()):
                self._import(node, scope, entry)
                self.through(node, user, scope, entry, rest, names)
        else:
            self._follow_value(node, user, self.scopes.origin(scope, name), value, rest, names)

    def _follow_value(
        self, node: Node, user: Scope, origin: Origin, value: Any, rest: Chain, names: frozenset[str]
    ) -> None:
        library_name = self.scopes.library_name(value) if callable(value) else None
        if origin.library:
            self._library(node, user, (*origin.library, *rest))
        elif library_name:
            self._library(node, user, tuple(library_name.split(".")))
        elif issubclass(type(value), type):
            node.link(self.node_of(value))
        else:
            node.link(self._global(origin.scope, origin.name, names))

    def _from_module(self, node: Node, user: Scope, module: object, rest: Chain, names: frozenset[str]) -> None:
        namespace = namespace_of(module)
        name = str(namespace.get("__name__"))
        if self.scopes.is_project_module(module) or name not in sys.modules:
            self.follow(node, user, self.scopes.of(namespace), rest, names)
        else:
            self._library(node, user, (*name.split("."), *rest))

    def through(self, node: Node, user: Scope, scope: Scope, entry: Import, rest: Chain, names: frozenset[str]) -> None:
        """Follow a name that `entry` binds in `scope`."""
        base = scope.absolute(entry.base, entry.level)
        target = self.scopes.named(base)
        if target is not None:
            self.follow(node, user, target, (*entry.attributes, *rest)[:_MAX_CHAIN], names)
        else:
            self._library(node, user, (*base.split("."), *entry.attributes, *rest))

    def _absent(self, node: Node, user: Scope, scope: Scope, chain: Chain, names: frozenset[str]) -> None:
        """What a module lacks may be a submodule, come from its `__getattr__`, or be set when the task runs."""
        inner = self.scopes.named(f"{scope.name}.{chain[0]}") if scope.folders else None
        if inner:
            self.follow(node, user, inner, chain[1:], names)
        elif scope is not user and "__getattr__" in (scope.namespace or scope.body.touching):
            node.link(self.whole(scope))

    def _library(self, node: Node, user: Scope, path: Chain) -> None:
        node.note(path)
        self._widen(node, user, reflection.of_library(path))

    def _widen(self, node: Node, user: Scope, reaches: tuple[str, ...]) -> None:
        build = self.scopes.named(MAIN) if reaches and MAIN in sys.modules else None
        if reflection.PICKLED in reaches:
            fill = partial(self._widen, user=user, reaches=reflection.BY_NAME)
            node.extras.append((reflection.WORKERS, self.graph.node("pickled", "code that pickles name", fill)))
        if reflection.OWN in reaches:
            node.link(self.whole(user))
        if reflection.ANY in reaches:
            node.imports_anything = True
            node.edges += [self.whole(scope) for scope in self.scopes.loaded if scope is not build]
        if build and reflection.BUILD in reaches:
            node.edges.append(self.whole(build))
        elif build and build.namespace and reflection.ANY in reaches and reflection.DEFINITIONS in reaches:
            found = (
                value for _, value in sorted(build.namespace.items()) if issubclass(type(value), FunctionType | type)
            )
            node.edges += [self.node_of(value) for value in found if not self.scopes.library_name(value)]

    def _words(self, node: Node, scope: Scope, chains: Iterable[Chain]) -> None:
        """Follow those words of some text that name a global."""
        for chain in chains:
            if chain[0] in (scope.namespace or scope.body.touching):
                self.follow(node, scope, scope, chain, _NONE)

    def _import(self, node: Node, scope: Scope, entry: Import) -> None:
        """Link what runs when this import does: the module, the packages above it and a submodule that it names."""
        module = scope.absolute(entry.module, entry.level)
        path = [*module.split("."), *(entry.attributes if entry.base == entry.module else ())]
        target: Scope | None = None
        for end in range(1, len(path) + 1):
            name, parent = ".".join(path[:end]), target
            target = self.scopes.named(name)
            if target is not None:
                self._loading(node, target)
            elif name in self.scopes.unfound and not (parent and parent.may_define(path[end - 1])):
                self._widen(node, scope, (reflection.ANY,))  # Another task may yet write it, and it may use anything.

    def _loading(self, node: Node, scope: Scope) -> None:
        if scope.namespace is not None:
            self._on_import(node, scope)
        else:
            node.edges.append(self.graph.node("run", f"module {scope.name}", partial(self._late_run, scope), scope))

    def _global(self, scope: Scope, name: str, names: frozenset[str]) -> Node:
        def fill(node: Node) -> None:
            assert scope.namespace is not None
            walk = self.value(node, scope, scope.namespace[name], names)
            walk.note_sharing([scope.namespace[name]])
            if not walk.asked_names:
                self._shared[scope, name] = node  # As most values are, it is the same to all code.

        node = self._shared.get((scope, name))
        node = node or self.graph.node(("global", name, names), f"global {scope.name}.{name}", fill, scope)
        node.complete()
        return node

    def _unwrapped(self, wrapper: object, node: Node) -> None:
        self.value(node, None, wrapper, WRAPPED)

    def _function(self, function: FunctionType, node: Node) -> None:
        if not self.scopes.is_project_function(function):
            node.note(function.__code__.co_firstlineno)  # Tells a library's lambdas apart.
            home = self.scopes.named(str(function.__module__))
            walk = self.value(node, home, definitions.state_of_wrapper(function))
            if not is_plain_wrapper(function):
                node.edges += map(self._annotations, walk.functions)
            return
        code, scope = function.__code__, self.scopes.of(function.__globals__)
        if id(code) not in self._summaries:
            self._summaries[id(code)] = summarise(scope.unwrapped(code)), code
        summary = self._summaries[id(code)][0]
        node.note(summary.digest)
        self._loading(node, scope)
        self.code(node, scope, summary)
        cells = definitions.cells_of(function)
        for chain in summary.locals:
            if namespace_of(cells.get(chain[0])):
                self._from_module(node, scope, cells[chain[0]], chain[1:], summary.names)
        held = {name: value for name, value in cells.items() if not namespace_of(value)}
        walk = self.value(node, scope, [*definitions.state_of_function(function), held], summary.names)
        walk.note_sharing([function.__defaults__, function.__kwdefaults__, *held.values()])
        node.extras.append((reflection.ANNOTATIONS, self._annotations(function)))
        self._documented(node, function, (attribute(function, "__doc__"), summary.texts))

    def _annotations(self, function: FunctionType) -> Node:
        def fill(node: Node) -> None:
            if not self.scopes.is_project_function(function):
                return
            scope, annotator = self.scopes.of(function.__globals__), definitions.annotator_of(function)
            if annotator is None:
                self.value(node, scope, function.__annotations__)
                texts = definitions.texts_of(function.__annotations__)
            else:
                self._function(annotator, node)
                texts = definitions.texts_in(annotator, function.__code__.co_varnames)
            self._words(node, scope, reflection.words(texts))

        return self.graph.node("annotations", f"signature of {self.node_of(function).name}", fill, function)

    def _class(self, cls: type, node: Node) -> None:
        scope = self.scopes.named(str(attribute(cls, "__module__")))
        self.value(node, scope, definitions.state_of_class(cls)).note_sharing(definitions.data_of_class(cls))
        annotator = definitions.annotator_of(cls)
        if annotator is not None:
            self._function(annotator, node)
        if scope is not None:
            self._loading(node, scope)
            self._words(node, scope, reflection.words(definitions.texts_of_class(cls)))
        order = self.graph.node(
            "order", f"order in {node.name}", lambda inner: inner.note(definitions.names_of(cls)), cls
        )
        node.extras.append((reflection.ORDER, order))
        self._documented(node, cls, vars(cls).get("__doc__"))

    def _documented(self, node: Node, subject: object, texts: object) -> None:
        docstring = self.graph.node("doc", f"docstring of {node.name}", lambda doc: doc.note(repr(texts)), subject)
        node.extras.append((reflection.DOCSTRINGS, docstring))

    def _whole(self, scope: Scope, node: Node) -> None:
        node.note(syntax.digest_of_tree(scope.tree))
        self._loading(node, scope)
        self._documented(node, scope, syntax.docstrings(scope.tree))
        if scope.folders:
            node.imports_anything = True  # Its submodules may be reached once something imports them.
        if scope.namespace is None:
            names = [*scope.body.touching]
            for entry in scope.imports.get("*", ()):
                self.through(node, scope, scope, entry, (), WRAPPED)
        else:
            names = [name for name, value in scope.namespace.items() if not _is_handle(value)]
        for name in sorted(set(names) - _MACHINERY - {"*"}):
            self.follow(node, scope, scope, (name,), WRAPPED)

    def _late_run(self, scope: Scope, node: Node) -> None:
        for statement in scope.body.statements:
            if not late.is_inert(statement, scope):
                node.note(statement.digest, statement.depth, statement.branch)
                self.code(node, scope, statement.summary)
                if not statement.summary.names.isdisjoint({"vars", "locals"}):
                    node.link(self.whole(scope))
        node.note(scope.readable)
        node.covers = scope.path if scope.readable else None
        self._documented(node, scope, syntax.docstrings(scope.tree))

    def _late_name(self, user: Scope, scope: Scope, chain: Chain, names: frozenset[str], node: Node) -> None:
        name = chain[0]
        for entry in scope.imports.get(name, ()):
            self.through(node, user, scope, entry, chain[1:], names)
        for entry in scope.imports.get("*", ()):
            self.through(node, user, scope, entry, chain, names)
        for statement in scope.body.touching.get(name, ()):
            if late.is_inert(statement, scope):
                node.note(statement.digest)
                self.code(node, scope, statement.summary)
        if name not in scope.body.touching:
            self._widen(node, user, reflection.of_library(("builtins", name)))
        self._absent(node, user, scope, chain, names)


def _kind(scope: Scope, name: str) -> str:
    nodes = [type(statement.node).__name__ for statement in scope.body.touching.get(name, ())]
    return "class" if nodes == ["ClassDef"] else "function" if nodes == ["FunctionDef"] else "global"


def _is_handle(value: Any) -> bool:
    return is_ours(value) and type(value.__ensue_reach__(WRAPPED)) is str
