"""A module or a function body as a flat list of simple statements."""

from __future__ import annotations

import ast
import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from ensue.fingerprint.code.bytecode import Chain, Summary, summarise
from ensue.fingerprint.digest import of_data

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_COMPOUND = (ast.If, ast.For, ast.AsyncFor, ast.While, ast.With, ast.AsyncWith, ast.Try, ast.TryStar)
_MAIN_GUARD = ast.parse("__name__ == '__main__'", mode="eval").body


class Statement:
    """A simple statement, a definition, or the head of a compound statement with empty bodies."""

    def __init__(self, node: ast.stmt, index: int, parent: Statement | None, branch: str) -> None:
        self.node = node
        self.index = index
        self.parent = parent  # The head that it stands under.
        self.branch = branch
        self.depth: int = parent.depth + 1 if parent else 0
        self.loop: Statement | None = parent.loop if parent else None  # The outermost.
        if self.loop is None and isinstance(node, ast.For | ast.While):
            self.loop = self

    @cached_property
    def digest(self) -> str:
        return digest_of_tree(self.node)

    @cached_property
    def summary(self) -> Summary:
        """What it uses. Names that are local to a function around it are listed among the globals."""
        node = self.node
        if isinstance(node, ast.Return):
            node = ast.copy_location(ast.Expr(node.value or ast.copy_location(ast.Constant(None), node)), node)
        with tolerantly():
            try:
                return summarise(compile(ast.Module([node], []), "<statement>", "exec", dont_inherit=True))
            except SyntaxError:  # It holds `yield`, `await` or `nonlocal`, so it cannot stand alone.
                names = sorted({found.id for found in ast.walk(node) if isinstance(found, ast.Name)})
                return Summary("", tuple((name,) for name in names), (), (), frozenset(names), (), ())

    @cached_property
    def executed(self) -> list[ast.AST]:
        """Its nodes, less the bodies of the functions that it defines."""
        nodes: list[ast.AST] = [self.node]
        for node in nodes:
            if isinstance(node, Function | ast.Lambda):
                nodes += [*getattr(node, "decorator_list", ()), node.args]
            else:
                nodes += ast.iter_child_nodes(node)
        return nodes

    @cached_property
    def binds(self) -> set[str]:
        node = self.node
        if isinstance(node, Definition):
            return {node.name}
        if isinstance(node, ast.Import | ast.ImportFrom):
            return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
        own = {
            id(name) for loop in self.executed if isinstance(loop, ast.comprehension) for name in ast.walk(loop.target)
        }
        stored = (name for name in self.executed if isinstance(name, ast.Name) and not isinstance(name.ctx, ast.Load))
        captures = (part for part in self.executed if isinstance(part, ast.MatchAs | ast.MatchStar))
        return {name.id for name in stored if id(name) not in own} | {part.name for part in captures if part.name}

    @cached_property
    def targets(self) -> list[ast.expr]:
        """The attributes and items that it sets or deletes."""
        parts = (part for part in self.executed if isinstance(part, ast.Attribute | ast.Subscript))
        return [part for part in parts if not isinstance(part.ctx, ast.Load)]

    @cached_property
    def discarded(self) -> set[ast.Call]:
        """The calls whose results it drops, so that they can be there only for what they do."""
        values = [node.value for node in self.executed if isinstance(node, ast.Expr)]
        if isinstance(self.node, ast.Assign) and self.binds == {"_"}:
            values.append(self.node.value)
        for value in values:
            match value:
                case ast.Tuple(elts=inner) | ast.List(elts=inner) | ast.BoolOp(values=[_, *inner]):
                    values += inner
                case ast.IfExp(body=one, orelse=other):
                    values += [one, other]
                case ast.ListComp(elt=one):
                    values.append(one)
        return {value for value in values if isinstance(value, ast.Call)}


class Body:
    """The statements of a module or a function, in order, with each compound one taken apart."""

    def __init__(self, nodes: list[ast.stmt]) -> None:
        self.statements: list[Statement] = []
        stack: list[tuple[ast.stmt, Statement | None, str]] = [(node, None, "") for node in reversed(nodes)]
        while stack:
            node, parent, branch = stack.pop()
            if _is_text(node) or isinstance(node, ast.Pass):
                continue
            head, blocks = _split(node)
            statement = Statement(head, len(self.statements), parent, branch)
            self.statements.append(statement)
            stack += [(inner, statement, label) for label, block in reversed(blocks) for inner in reversed(block)]

    @cached_property
    def touching(self) -> dict[str, list[Statement]]:
        """For each name, the statements that bind it or plainly change what it holds."""
        found: dict[str, list[Statement]] = {}
        for statement in self.statements:
            methods = [call.func for call in statement.discarded if isinstance(call.func, ast.Attribute)]
            changed = [chain[0] for chain in map(dotted, (*statement.targets, *methods)) if chain]
            for name in statement.binds.union(changed):
                found.setdefault(name, []).append(statement)
        return found


def parse(source: bytes) -> ast.Module:
    with tolerantly():
        return ast.parse(source)


def dotted(node: ast.expr) -> Chain:
    """`a.b(1)[2].c` gives ("a", "b", "c"); what does not start from a name gives ()."""
    names: list[str] = []
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Attribute):
            names.append(node.attr)
        if isinstance(node, ast.Call):
            node = node.func
        elif isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        else:
            return ()
    return (node.id, *reversed(names))


def called_within(node: ast.expr) -> Iterator[str]:
    """`a.b(1)[2].c` gives "b"."""
    while isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Call):
            yield (dotted(node) or ("",))[-1]
        node = node.func if isinstance(node, ast.Call) else node.value


def digest_of_tree(tree: ast.AST) -> str:
    """Leave out positions and docstrings. Unlike `ast.dump`, this does not recurse."""
    facts: list[object] = []
    items: list[object] = [tree]
    for item in items:
        if isinstance(item, ast.AST):
            facts.append([type(item).__name__])
            items += [value for field, value in ast.iter_fields(item) if field != "kind"]
        elif isinstance(item, list):
            kept = [inner for inner in item if not _is_text(inner) and not isinstance(inner, ast.Pass)]
            facts.append([len(kept)])
            items += kept
        else:
            facts.append(item)
    return of_data(facts)


def docstrings(tree: ast.AST) -> list[str | None]:
    return [
        ast.get_docstring(node, clean=False) for node in ast.walk(tree) if isinstance(node, Definition | ast.Module)
    ]


def _is_text(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _split(node: ast.stmt) -> tuple[ast.stmt, list[tuple[str, list[ast.stmt]]]]:
    """Return the head of a statement and the blocks under it."""
    if not isinstance(node, (*_COMPOUND, ast.Match)):
        return node, []
    head = copy.copy(node)
    holders: list[ast.AST] = [head]
    for field in ("handlers", "cases"):
        if hasattr(head, field):
            setattr(head, field, [copy.copy(clause) for clause in getattr(head, field)])
            holders += getattr(head, field)
    blocks = []
    for number, holder in enumerate(holders):
        for field in ("body", "orelse", "finalbody"):
            block = getattr(holder, field, None)
            if block:
                blocks.append((f"{field} {number}", block))
                setattr(holder, field, [ast.copy_location(ast.Pass(), node)])
    if isinstance(node, ast.If) and digest_of_tree(node.test) == digest_of_tree(_MAIN_GUARD):
        del blocks[0]
    return head, blocks


@contextmanager
def tolerantly() -> Iterator[None]:
    """Accept what an import accepts, which nests deeper than trees may, and do not repeat its warnings."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 4000))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.setrecursionlimit(limit)
