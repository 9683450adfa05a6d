"""Finds the part of the graph that a gradient or an export covers, its *stretch*, whatever clusters it lies in."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ensue import Handle, extension
from ensue.errors import Mistake
from ensue.tensor import trees
from ensue.tensor.exports import Export
from ensue.tensor.gradient import Gradient
from ensue.tensor.handles import Kind
from ensue.tensor.program import Apply
from ensue.tensor.steps import Numbering, Step, StepGraph
from ensue.tensor.trees import Place, Slot


def settle_gradient(step: Step, graph: StepGraph) -> None:
    """Make a gradient a step like any other, whose inputs are those of its stretch."""
    given = step.inputs
    ends, starts, weights = (_steps_in(step, name) for name in ("of", "wrt", "upstream"))
    above = _above(ends, starts)
    variables = _variables(starts, ends, above)
    roots = [whole for whole, _ in variables.values()]
    step.stretch = _between(roots, above, lambda one: one.kind is Kind.STOP)
    blockers = [one for one in step.stretch if not _passes_gradient(one)]
    if blockers:
        blocker = _best_to_name(blockers)
        way = "Give it gradient=" if blocker.kind is Kind.HOST else "Make it an op"
        raise _refusal(
            step, f"no gradient can pass {_description(blocker)}. {way}, or put tensor.stop_gradient after it"
        )
    _check_unambiguous(step, roots, above, graph)
    numbering = Numbering(step.stretch, [*ends, *roots])
    # What is in the stretch and also weights it is taken as it is, outside.
    inputs = list(dict.fromkeys([*numbering.inputs, *weights]))
    numbering = Numbering(step.stretch, [*ends, *roots], first=inputs)

    def variable(slot: Slot) -> Slot:
        whole, keys = variables[given[slot.number]]
        return Slot(numbering.numbers[whole], keys)

    program = numbering.program(_renumbered(step, "of", lambda slot: Slot(numbering.numbers[given[slot.number]])))
    upstream = _renumbered(step, "upstream", lambda slot: Slot(inputs.index(given[slot.number])))
    step.action = Gradient(program, _renumbered(step, "wrt", variable), upstream)
    step.inputs = step.above = inputs


def settle_export(step: Step, graph: StepGraph) -> Export:
    """Return what an export traces. The step's inputs become the feeds, then the values to freeze."""
    given = step.inputs
    feeds = {name: given[slot.number] for name, slot in step.arguments["feeds"].items()}
    starts, ends = list(feeds.values()), _steps_in(step, "of")
    if len(set(starts)) < len(starts):
        raise _refusal(step, "two feeds stand for the same value; keep one of them")
    above = _above(ends, starts)
    # What an ordinary task made is frozen, as weights are, even if the task read the feed to make it.
    cut = set(starts)
    needed = _reached(ends, lambda one: one not in cut and _is_traced(one) and one in above)
    for name, (whole, _) in zip(feeds, _variables(starts, ends, needed).values(), strict=True):
        if whole is not feeds[name]:
            raise _refusal(step, f"the feed {name} is a part of '{whole.name}', which an op takes whole; feed that")
    step.stretch = _between(starts, needed, lambda one: one in cut or not _is_traced(one))
    used = {one for member in step.stretch for one in member.inputs} | set(ends)
    blockers = [one for one in step.stretch if one.kind is Kind.HOST]
    for feed in starts:
        if feed not in used:
            blockers += [one for one in _between([feed], above, cut.__contains__) if not _is_traced(one)]
    if blockers:
        blocker = _description(_best_to_name(blockers))
        raise _refusal(
            step, f"{blocker} lies between the feeds and the result, and cannot be exported; feed its result"
        )
    _check_unambiguous(step, starts, needed, graph)
    numbering = Numbering(step.stretch, ends, first=starts)
    program = numbering.program(_renumbered(step, "of", lambda slot: Slot(numbering.numbers[given[slot.number]])))
    step.inputs, step.above = numbering.inputs, numbering.inputs[len(starts) :]  # of a feed, only the shape counts
    lines = []
    for line, member in zip(program.lines, numbering.members, strict=True):
        lines.append(line._replace(shard=None, name=member.options.get("name", "")))
    suffix = Path(step.arguments["to"]).suffix.lower()
    batch, tolerance = tuple(step.arguments["batch"]), step.arguments["tolerance"]
    return Export(program._replace(lines=tuple(lines)), tuple(feeds), batch, suffix, tolerance)


def _steps_in(step: Step, argument: str) -> list[Step]:
    slots = trees.leaves(step.arguments[argument], lambda leaf: type(leaf) is Slot)
    return list(dict.fromkeys(step.inputs[slot.number] for slot in slots.values()))


def _renumbered(step: Step, argument: str, function: Callable[[Slot], Slot]) -> Any:
    return trees.mapped(lambda _, leaf: function(leaf) if type(leaf) is Slot else leaf, step.arguments[argument])


def _reached(ends: list[Step], goes_on: Callable[[Step], bool]) -> dict[Step, None]:
    """Return the ends and what they depend on, as an ordered set. The walk passes only the steps that `goes_on`."""
    found, stack = dict.fromkeys(ends), list(ends)
    while stack:
        step = stack.pop()
        if goes_on(step):
            new = [one for one in dict.fromkeys(step.above) if one not in found]
            found.update(dict.fromkeys(new))
            stack += new
    return found


def _above(ends: list[Step], starts: list[Step]) -> dict[Step, None]:
    """Return the ends and what they depend on, back to the earliest start: each round of a loop costs only itself."""
    earliest = min((_wholes(start)[-1][0].position for start in starts), default=0)
    return _reached(ends, lambda step: step.position > earliest)


def _between(starts: list[Step], above: dict[Step, None], blocks: Callable[[Step], bool]) -> list[Step]:
    """Return the steps among `above` that depend on a start, other than through one that `blocks`."""
    varying, found = set(starts), []
    for step in sorted(above, key=lambda one: one.position):
        if not blocks(step) and not varying.isdisjoint(step.above):
            varying.add(step)
            found.append(step)
    return found


def _is_part(step: Step) -> bool:
    return step.kind in (Kind.PART, Kind.TASK) and step.action is not None and type(step.arguments["key"]) in (str, int)


def _wholes(step: Step) -> list[tuple[Step, Place]]:
    """Return the step and the values that it is a part of, each with the keys that lead to it."""
    chain: list[tuple[Step, Place]] = [(step, ())]
    while _is_part(step):
        keys = (step.arguments["key"], *chain[-1][1])
        step = step.inputs[0]
        chain.append((step, keys))
    return chain


def _variables(starts: list[Step], ends: list[Step], above: dict[Step, None]) -> dict[Step, tuple[Step, Place]]:
    """Where `params["w"]` is asked about and an op takes `params` whole, it is `params` that must vary."""
    taken = {*ends, *(one for step in above if not _is_part(step) and _is_traced(step) for one in step.above)}
    variables = {}
    for start in starts:
        for whole, keys in _wholes(start):  # The last, and so the largest, wins.
            if whole is start or whole in taken:
                variables[start] = whole, keys
    return variables


def _is_traced(step: Step) -> bool:
    return step.action is not None and step.kind not in (Kind.SAVE, Kind.RESTORE)


def _passes_gradient(step: Step) -> bool:
    if step.kind is Kind.HOST:
        return isinstance(step.action, Apply) and step.action.op.gradient is not None
    return _is_traced(step)


def _best_to_name(blockers: list[Step]) -> Step:
    """A command is reached through a save, files and loads, none of which is what the user has to change."""
    return min(reversed(blockers), key=lambda one: (one.kind is Kind.FILE, one.kind is Kind.SAVE, one.hidden))


def _description(step: Step) -> str:
    if not step.handles:
        return f"the file {step.name}"
    what = "task"
    if step.kind is Kind.HOST:
        what = "host op"
    elif extension.declaration_of(step.handles[0]).function is None:
        what = "command"
    return f"the {what} '{step.name}' ({step.where})"


def _refusal(step: Step, text: str) -> Mistake:
    return Mistake(f"{step.where}: {text}")


def _check_unambiguous(step: Step, starts: list[Step], above: dict[Step, None], graph: StepGraph) -> None:
    """Refuse a variable or a feed that stands for more than one place in the program."""
    varying = set(starts)
    for other in above:
        inside = varying.intersection(other.stretch)
        if other.kind is Kind.GRAD and inside:
            raise _refusal(
                step,
                f"'{inside.pop().name}' lies inside the gradient at {other.where}, which computes it "
                "afresh; start from one of that gradient's inputs",
            )
    # Equal declarations are one step, so two biases made by the same call would be varied as one.
    twins = {
        start for start in starts if len(start.handles) > 1 and start.kind is not Kind.LOAD and not _is_part(start)
    }
    used: dict[Step, Handle] = {}
    if not twins:
        return
    for handle in [handle for member in step.stretch for handle in member.handles]:
        for need in extension.declaration_of(handle).needs:
            twin = graph.find(need)
            if twin is not None and twin in twins and used.setdefault(twin, need) is not need:
                raise _refusal(
                    step,
                    f"'{twin.name}' is declared at {used[twin].where} and again at {need.where} with equal arguments, "
                    "so both are one value. Use one handle, or tell them apart with .options(name=...)",
                )
