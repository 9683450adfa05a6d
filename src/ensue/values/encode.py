"""One walk over a value gives its digest and, where it is plain data, its stored form."""

from __future__ import annotations

from ensue.errors import EnsueError, Unstorable
from ensue.fingerprint.digest import blake3
from ensue.values import kinds
from ensue.values.primitives import COUNT, INLINE, MAX_DEPTH, RUN, SCALARS, Blob, allowance, run_of, size_of, utf8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import Any

    from ensue.values.places import Frame

    Leaf = Callable[[Any], str | None]

_TAGS: dict[type, bytes] = {list: b"[", tuple: b"(", dict: b"{", set: b"<", frozenset: b">"}
_NEVER_ASKED = {*SCALARS, complex, bytearray}


class Encoder:
    """Encodes values without recursion. It remembers what it has met, so that a shared part is hashed once."""

    def __init__(self, leaf: Leaf | None = None) -> None:
        self.leaf = leaf
        self.plain = True
        self.pieces: dict[bytes, bytes | Blob] = {}
        self.expanded = 0  # The size of the pieces, each counted as often as it is mentioned.
        self.depth = 0
        self.paths: dict[str, None] = {}
        self.refs: dict[str, None] = {}
        # By id. The pickler reuses these, so `__reduce__` runs once and what is stored is what was digested.
        self.reductions: dict[int, tuple[Any, ...]] = {}
        self.orders: dict[int, Sequence[Any]] = {}  # The members of each set, in their canonical order.
        self.parts: dict[int, tuple[bool, Sequence[Any]]] = {}  # Whether an object is plain data, and what it holds.
        # By id: None while open; then the encoding, expanded size, height and the object, which keeps its id taken.
        self._seen: dict[int, tuple[bytes, int, int, object] | None] = {}
        self._cycles: dict[int, int] = {}

    @property
    def has_cycles(self) -> bool:
        return bool(self._cycles)

    def can_be_expanded(self) -> bool:
        """Tell whether there is room for a copy of each part wherever it is mentioned."""
        return self.expanded <= allowance(sum(map(size_of, self.pieces.values())))

    def encode(self, value: object) -> bytes:
        """Return the root of a value's encoding. This is one loop, since a call for each item would double its time."""
        stack: list[Frame] = []
        out: list[bytes] = []
        items: Iterator[Any] = iter((value,))
        seen, scalars = self._seen, SCALARS
        reached = 0
        while True:
            for item in items:
                scalar = scalars.get(type(item))
                if scalar is not None and (encoded := scalar(item)) is not None:
                    out.append(encoded)
                elif id(item) in seen:
                    encoded, height = self._again(item)
                    out.append(encoded)
                    reached = max(reached, len(stack) + height)
                elif type(item) is Blob:
                    self.pieces[item.digest] = item
                    self.expanded += item.size
                    out.append(b"#" + item.digest)
                else:
                    try:
                        tag, children = self._open(item)
                    except _Refused as refusal:
                        from ensue.values.places import refuse

                        raise refuse(item, stack, items, refusal.args[0]) from None
                    seen[id(item)] = None
                    stack.append((item, tag, children, items, out, self.expanded, reached))
                    reached = len(stack)
                    out = []
                    items = iter(children if len(children) < RUN else _after_runs(tag, children, out))
                    break
            else:
                if not stack:
                    self.depth = max(self.depth, reached)
                    return out[0]
                item, tag, children, items, outer, before, outer_reached = stack.pop()
                outer.append(self._close(item, tag, children, out, before, reached - len(stack)))
                out = outer
                if outer_reached > reached:
                    reached = outer_reached
            if reached > MAX_DEPTH:
                raise Unstorable(f"the value is nested more than {MAX_DEPTH:,} levels deep; give it a flatter shape")

    def _again(self, item: object) -> tuple[bytes, int]:
        known = self._seen[id(item)]
        if known is None:  # A cycle. Its target is numbered, and says so when it closes.
            self.plain = False
            return COUNT.pack(b"^", self._cycles.setdefault(id(item), len(self._cycles))), 0
        self.expanded += known[1]
        return known[0], known[2]

    def _open(self, item: Any) -> tuple[bytes, Sequence[Any]]:
        cls = type(item)
        tag = _TAGS.get(cls)
        if tag is None:
            return self._open_object(item)
        if cls is dict:
            return tag, [*item, *item.values()]
        if cls is tuple:
            return tag, item
        if cls is list:
            table = kinds.split_rows(item) if len(item) >= RUN else None
            return (b"K", table) if table else (tag, item)
        return tag, sorted(item) if set(map(type, item)) in ({int}, {str}) else [*item]

    def _open_object(self, item: Any) -> tuple[bytes, Sequence[Any]]:
        text = None if self.leaf is None or type(item) in _NEVER_ASKED else self.leaf(item)
        if text is not None:
            return b"L", (utf8(text),)
        try:
            path = kinds.path_text(item)
            if path is not None:
                self.paths[path] = None
            parts = kinds.split(item)
            if parts is not None:
                self.reductions[id(item)] = (kinds.join, parts)
                self.parts[id(item)] = (True, parts)
                return b"K", parts
            from ensue.values.objects import describe, has_state

            self.plain = False
            tag, children = describe(item, self.reductions, self.refs)
            if has_state(item, tag):
                self.parts[id(item)] = (False, children)
            return tag, children
        except (EnsueError, MemoryError):
            raise
        except Exception as error:
            raise _Refused(error) from None

    def _close(
        self, item: Any, tag: bytes, children: Sequence[Any], out: list[bytes], before: int, height: int
    ) -> bytes:
        key = id(item)
        keep = tag not in b"[({"
        if tag in b"<>":
            if len(out) == len(children) > 1 and set(map(type, children)) not in ({int}, {str}):
                order = sorted(range(len(out)), key=out.__getitem__)
                out, children = [out[i] for i in order], [children[i] for i in order]
            self.orders[key] = children
        encoded = COUNT.pack(tag, len(children)) + b"".join(out)
        if key in self._cycles:
            encoded, keep = COUNT.pack(b"=", self._cycles[key]) + encoded, True
        if len(encoded) > INLINE:
            digest = blake3(encoded).digest()
            self.pieces[digest] = encoded
            self.expanded += len(encoded)
            encoded, keep = b"@" + digest, True
        if keep:
            self._seen[key] = (encoded, self.expanded - before, height, item)
        else:
            del self._seen[key]  # Walking a small container again costs less than remembering them all.
        return encoded


class _Refused(Exception):
    """Carries an object's own error to where its place in the value is known."""


def _after_runs(tag: bytes, children: Sequence[Any], out: list[bytes]) -> Sequence[Any]:
    """Encode at once what leading children can be, and return the others."""
    if tag in b"<>" and type(children[0]) is float:
        return children  # Not sorted yet: NaN has no place in the order of numbers.
    half = len(children) // 2
    groups = (children[:half], children[half:]) if tag == b"{" else (children,)
    for group in groups:
        run = run_of(group)
        if run is None:
            return group if out else children
        out.append(run)
    return ()
