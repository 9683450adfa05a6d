"""The graph as text for Mermaid or Graphviz. Names appear only inside quoted labels, never as identifiers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from ensue.report.outline import Box
from ensue.text import printable

# All but the characters of common names; and these too where they could start a list, a link or emphasis.
_MEANINGFUL = re.compile(
    r"[^\w ./,=:()\[\]-]|^[ =\[-]|^\d(?=\d*\))|(?<![^\W_])_|_(?![^\W_])|\.(?= |$)|(?<=www)\.|(?<=\])\(|:(?! )"
)


def _lines(box: Box) -> list[str]:
    return [printable(line) for line in (*box.names, box.task.spec.traits.details) if line]


def _arrows(boxes: dict[str, Box]) -> Iterator[tuple[int, int, bool]]:
    """Yield the two ends of each arrow, and whether the first added the second."""
    numbers = {name: number for number, name in enumerate(boxes)}
    for name, box in boxes.items():
        yield from ((numbers[need], numbers[name], False) for need in box.needs)
        if box.parent and box.parent not in box.needs:
            yield numbers[box.parent], numbers[name], True


def mermaid(boxes: dict[str, Box]) -> Iterator[str]:
    def escaped(line: str) -> str:
        # Mermaid reads Markdown, HTML, formulas and directives even between quotes.
        return _MEANINGFUL.sub(lambda found: f"#{ord(found[0])};", line)

    yield "flowchart LR"
    for number, box in enumerate(boxes.values()):
        yield f'  t{number}["{"<br>".join(map(escaped, _lines(box)))}"]'
    for tail, head, added in _arrows(boxes):
        yield f"  t{tail} {'-.->' if added else '-->'} t{head}"


def dot(boxes: dict[str, Box]) -> Iterator[str]:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    yield from ("digraph ensue {", "  rankdir=LR;", "  node [shape=box];")
    for number, box in enumerate(boxes.values()):
        label = "\\n".join(line.translate(escapes) for line in _lines(box))
        yield f'  t{number} [label="{label}"];'
    for tail, head, added in _arrows(boxes):
        yield f"  t{tail} -> t{head}{' [style=dashed]' if added else ''};"
    yield "}"


FORMATS: dict[str, Callable[[dict[str, Box]], Iterator[str]]] = {"mermaid": mermaid, "dot": dot}
