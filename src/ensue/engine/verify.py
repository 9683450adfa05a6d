"""Runs a task again and compares, leaving its outputs and its record as they were."""

from __future__ import annotations

import os
from itertools import zip_longest
from typing import TYPE_CHECKING

from ensue import paths
from ensue.engine.execution import Execution
from ensue.engine.graph import Node
from ensue.fingerprint.files import CHUNK, FOLDER
from ensue.records import is_file

if TYPE_CHECKING:
    from ensue.engine.session import Session
    from ensue.engine.step import Stepper, Steps


def trial(stepper: Stepper, session: Session, execution: Execution, node: Node) -> Steps:
    record, workspace = node.record, session.workspace
    if record is None or node.spec.options.get("always") or not session.is_to_verify(node):
        return
    while (granted := (yield from stepper.reserve(node))) is None:
        pass
    old = record.entry.outputs
    # After a crash from here on, the next run finds the outputs missing, and restores or remakes them.
    aside = {path: workspace.set_aside(node.name, path) for path, state in old.items() if state != FOLDER}
    workspace.prepare(node)
    job = execution.fresh().job(*granted)._replace(log=f"{paths.STATE}/tmp/{session.run}-verify")
    report = yield job, execution
    _, bundle, value, error = execution.collect(report, "it is a trial")
    found = [f"it failed this time: {error}"] if error else []
    for path in sorted(old.keys() | bundle.outputs.keys()) if not error else ():
        before, now = old.get(path), bundle.outputs.get(path)
        if before != now:
            both = before and now and is_file(before) and is_file(now) and before[:64] != now[:64]
            how = (
                _first_difference(aside[path], path)
                if both and not bundle.secret
                else "it contains a secret"
                if both
                else "in kind or mode"
                if before and now
                else "made only once"
            )
            found.append(f"{path} differs: {how}")
    if not error and (value and value.digest) != (record.entry.value and record.entry.value.digest):
        found.append("its result differs")
    if found and node.spec.options.get("device"):
        found.append("the low bits of a tensor program vary with sharding and the number of cores")
    session.history.write(node.name, record, bundle.outputs)
    workspace.clear(node.name, None, {path for path, state in old.items() if state == FOLDER})
    for path, place in aside.items():
        workspace.put_back(place, path)
    session.history.write(node.name, record)
    workspace.succeeded(node.name)
    session.verdicts[node.name] = found


def _first_difference(old: str, new: str) -> str:
    offset = line = 0
    with open(old, "rb") as first, open(new, "rb") as second:
        for a, b in zip_longest(
            iter(lambda: first.read(CHUNK), b""), iter(lambda: second.read(CHUNK), b""), fillvalue=b""
        ):
            same = len(a) if a == b else len(os.path.commonprefix([a, b]))
            offset, line = offset + same, line + a.count(b"\n", 0, same)
            if a != b:
                start = max(same - 20, a.rfind(b"\n", 0, same) + 1)
                was, now = (repr(one[start : same + 30].partition(b"\n")[0])[1:] for one in (a, b))
                return f"first at byte {offset + 1}, line {line + 1}: {was} then, {now} now"
    return "it changed while it was compared"
