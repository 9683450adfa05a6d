"""Where clusters end. It follows from the declared graph alone, never from what is cached: fusion changes low bits.

A cluster has one result. So a value that two clusters need is stored, an edit reruns only what is below it, and no
cluster can wait for itself through a task outside it.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection

from ensue.tensor.handles import Kind
from ensue.tensor.steps import Step

MAX_OPS = 500  # XLA's compile time grows faster than a program's length
_MAX_ASKED = 16  # every op has a program for when it is asked for; this keeps their total linear in the graph

_ALONE = (Kind.HOST, Kind.RESTORE, Kind.EXPORT)  # Each of these is a cluster by itself.
_NEVER_INSIDE = (*_ALONE, Kind.SAVE)


def clusters(steps: list[Step], needed: Collection[Step]) -> dict[Step, list[Step]]:
    """Return the members of each cluster by its last step. `needed` are those that other kinds of task use."""
    own = [step for step in steps if step.own]
    covered = {member for step in own for member in step.stretch}
    users: dict[Step, set[Step]] = {step: set() for step in own}
    found: dict[Step, list[Step]] = {}
    for step in reversed(own):
        ends = users[step]  # the clusters that use it
        runs_by_default = step.options.get("default", not ends and step not in covered)
        must_be_stored = runs_by_default or step in needed or step.needs_own_task
        if not ends and not must_be_stored:
            continue
        end = step
        if len(ends) == 1 and not must_be_stored and step.kind not in _NEVER_INSIDE:
            (user,) = ends
            if user.kind not in _ALONE and len(found[user]) < MAX_OPS:
                end = user
        found.setdefault(end, []).append(step)
        for one in step.inputs:
            if one.own:
                users[one].add(end)
    # A part of a stored value is picked before the cluster that uses it, so that only that part counts.
    inside = {member for end, members in found.items() for member in members if member is not end}
    for step in own:
        if step in inside and step.kind is Kind.PART and inside.isdisjoint(step.inputs):
            inside.remove(step)
            found[step] = [step]
    return {end: [one for one in members if one is end or one in inside] for end, members in found.items()}


def asked_for(step: Step, stored: Collection[Step]) -> list[Step]:
    """Return what to compute when a value inside a cluster is asked for: the nearest steps that are not stored."""
    members: list[Step] = []
    seen, waiting = {step}, [(-step.position, step)]
    while waiting and len(members) < _MAX_ASKED:
        _, member = heapq.heappop(waiting)
        members.append(member)
        if member.kind in _ALONE:
            continue
        for one in member.inputs:
            if one.own and one not in seen and one not in stored and one.kind not in _NEVER_INSIDE:
                seen.add(one)
                heapq.heappush(waiting, (-one.position, one))
    return members
