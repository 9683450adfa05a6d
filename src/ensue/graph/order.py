"""Walks a graph of any depth without recursion."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterable
    from typing import TypeVar

    T = TypeVar("T")

MAX_TASKS = 2_000_000


def upstream(goals: Iterable[T], edges: Callable[[T], Iterable[T]], key: Callable[[T], Hashable] = id) -> list[T]:
    """Return the goals and all that `edges` leads to, each after those it leads to.

    Nodes with equal keys are one node. `edges` is called once for each, as the walk first reaches it.
    """
    order, seen = [], set()
    stack: list[tuple[T, bool]] = [(goal, False) for goal in goals][::-1]
    while stack:
        one, ready = stack.pop()
        if ready:
            order.append(one)
        elif key(one) not in seen:
            seen.add(key(one))
            stack.append((one, True))
            stack += [(earlier, False) for earlier in edges(one)][::-1]
    return order
