"""Carries the handles of a script or notebook, and their feed, to a host."""

from __future__ import annotations

import io
import linecache
import os
import pickle
from types import CodeType
from typing import Any

from ensue.errors import Mistake, suggestion
from ensue.graph import freeze
from ensue.graph.builtin import gather
from ensue.graph.context import current
from ensue.graph.handle import Handle


def send(goal: Handle | None, feed: dict[Handle | str, Any]) -> bytes:
    import cloudpickle  # type: ignore[import-untyped]

    sources: dict[tuple[str, int], tuple[str, str]] = {}

    class Noting(cloudpickle.Pickler):  # type: ignore[misc]
        """cloudpickle drops the names of files, so the lines that a traceback may show travel beside the code."""

        def reducer_override(self, item: object) -> Any:
            if isinstance(item, CodeType):
                name = item.co_filename if os.path.exists(item.co_filename) else "a cell"
                for line in filter(None, {line for _, _, line in item.co_lines()}):
                    sources[item.co_name, line] = name, linecache.getline(item.co_filename, line)
            return super().reducer_override(item)

    fed = [(which, gather(value)) for which, value in feed.items()]
    goals = [*([goal] if goal is not None else []), *(stand_in for _, stand_in in fed)]
    current.sending = True
    try:
        # In this order each handle's needs are pickled before it, so a long chain needs no recursion.
        handles = freeze.reachable(goals, current.handles)
        Noting(data := io.BytesIO()).dump((handles, goal, fed))
        return data.getvalue() + pickle.dumps(sources)
    except (pickle.PicklingError, TypeError) as error:
        raise Mistake(
            f"a task function uses a global that cannot be sent to the process that runs it: {error}. Make that "
            "object inside the task"
        ) from None
    finally:
        current.sending = False


def receive(data: bytes, declared: list[Handle]) -> tuple[list[Handle], Handle | None]:
    handles, goal, fed = pickle.load(stream := io.BytesIO(data))
    current.sources = pickle.load(stream)
    for handle in handles:
        # Calls from a script come one at a time. Under one name, each would remove the outputs of the one before.
        if handle.arguments.outputs and not isinstance(handle.action, str) and "label" not in handle.settings:
            handle.settings["label"] = f"{handle.label}[{handle.arguments.outputs[0][1]}]"
    handles = [*declared, *handles]
    names = freeze.names_of(handles) if fed else {}
    targets = []
    for which, stand_in in fed:
        same = [
            one
            for one in handles
            if (names[one.ident] == which if isinstance(which, str) else one.ident == which.ident)
        ]
        if not same and isinstance(which, str):
            raise Mistake(f"there is no task '{which}' to feed here.{suggestion(which, names.values())}")
        if not same:
            raise Mistake(f"'{which.label}' is fed, but the target does not need it; feed the handle that it was given")
        targets += [(one, stand_in.arguments, names[one.ident]) for one in same]
    for handle, arguments, name in targets:
        if handle.arguments.outputs and any(_takes_path_of(handle, other) for other in handles):
            raise Mistake(f"'{name}' cannot be fed, since another task takes its output by path; pass its handle")
        # Under another name, so that the task's own record and outputs stay.
        handle.action, handle.arguments, handle.after = gather, arguments, []
        handle.settings = {"label": f"{name} (fed)", "hidden": True, "default": False}
    for handle in handles:
        handle._ident = ""
    return handles, goal


def _takes_path_of(maker: Handle, other: Handle) -> bool:
    made = {path for _, path, _, _ in maker.arguments.outputs}
    return any(path in made for _, path in other.arguments.inputs)
