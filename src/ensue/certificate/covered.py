"""The tasks that a certificate shows to be up to date. After a small edit that is nearly all, so none is listed."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain


class Covered(Collection[str]):
    """The tasks of a plan, less a few."""

    def __init__(self, planned: Collection[str], left_out: set[str]) -> None:
        """`left_out` holds only tasks of the plan."""
        self._planned, self._left_out = planned, left_out

    def __contains__(self, name: object) -> bool:
        return name in self._planned and name not in self._left_out

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._planned if name not in self._left_out)

    def __len__(self) -> int:
        return len(self._planned) - len(self._left_out)

    def left_out_of(self, planned: Collection[str]) -> set[str]:
        """Return all of the plan's tasks that are not covered."""
        return self._left_out if self._planned else set(planned)

    def others_among(self, planned: Collection[str]) -> list[str]:
        """Return those of the plan's tasks that are not covered, in the order given."""
        return [name for name in planned if name in self._left_out] if self._planned else list(planned)


class Untouched(Mapping[str, list[str]]):
    """The tasks that were trusted without a look, each with the names under which it is reported."""

    def __init__(self, covered: Collection[str], added: set[str], shown: dict[str, list[str]]) -> None:
        """`covered` are tasks of the plan, and `added` those that other tasks have added."""
        self._covered, self._added, self._shown = covered, added, shown

    def __getitem__(self, name: str) -> list[str]:
        return self._shown.get(name, [name])

    def __contains__(self, name: object) -> bool:
        return name in self._covered or name in self._added

    def __iter__(self) -> Iterator[str]:
        return chain(self._covered, self._added)

    def __len__(self) -> int:
        return len(self._covered) + len(self._added)

    def reported_names(self) -> Collection[str]:
        renamed = {name: shown for name, shown in self._shown.items() if name in self}
        return set(self).difference(renamed).union(*renamed.values()) if renamed else self
