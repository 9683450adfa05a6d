"""The world as tasks on a cluster see it: the project is the caller's, and all else is a worker's.

Workers may differ. A result stands if one of them has the tools that made it, since a run could have gone to that one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

from ensue.cluster import variables
from ensue.cluster.link import Link, Lost, Worker
from ensue.cluster.terms import IN_A_MIRROR, MOVED, SETTLED, Facts
from ensue.engine.graph import Graph, Node
from ensue.engine.harvest import Reader, Tokens
from ensue.engine.manifest import Manifests
from ensue.engine.world import World
from ensue.execute import environment
from ensue.fingerprint.files import UNKNOWN
from ensue.records import Manifest, Observed


def is_workers(key: str) -> bool:
    return key[0] in "wWpf" or (key[0] in "rsdm" and key[1] == "/") or (key[0] == "h" and ":/" in key[:24])


class ClusterWorld(World):
    home: World  # the caller's own, in which the plan is made and checked
    link: Link
    facts: Facts  # of the first worker, which speaks for all in keys
    workers: Callable[[], list[Worker]]  # waits until there is one, unless the run is ending

    @property
    def graph(self) -> Graph:  # type: ignore[override]
        return self.home.graph

    def forget(self) -> None:
        super().forget()
        self.home.forget()
        for worker in self.link.workers:
            worker.states.clear()

    def listing(self, folder: str) -> tuple[str, ...] | None:
        return self.home.listing(folder)  # `--watch` hears of it there

    def variable(self, name: str) -> str | None:
        return self.facts.variables.get(name) if name in variables.WORKERS else super().variable(name)

    def state(self, key: str) -> str:
        if not is_workers(key):
            return IN_A_MIRROR if key == IN_A_MIRROR else super().state(key)
        return next((states[0] for states in self._answers([key])), UNKNOWN)

    def differences(self, observed: Observed, enough: int = 1) -> list[str]:
        keys = list(filter(is_workers, observed))
        found = super().differences({key: observed[key] for key in observed if not is_workers(key)}, enough)
        if not keys or len(found) >= enough:
            return found
        fewest = keys
        for states in self._answers(keys):
            fewest = min(fewest, [key for key, now in zip(keys, states, strict=True) if now != observed[key]], key=len)
            if not fewest:
                break
        return [*found, *fewest][:enough]

    def _answers(self, keys: list[str]) -> Iterable[list[str]]:
        """Yield what each worker finds. Most often the first is enough; if not, the rest are asked at once."""
        env = self.viewer.spec.options.get("env") if self.viewer else None
        path = env.get("PATH", "") if isinstance(env, dict) else ""
        questions = [(key, path * (key[0] in "wW")) for key in keys]

        async def ask(worker: Worker) -> list[str] | None:
            known = {one: state for one in questions if (state := worker.states.get(one)) is not None}
            if new := [one for one in questions if one not in known]:
                if (states := await self.link.call(worker, "ask", "states", [key for key, _ in new], path)) is None:
                    return None
                known.update(zip(new, states, strict=True))
                worker.states.update(known)
            return [known[one] for one in questions]

        workers = self.workers()
        for group in (workers[:1], workers[1:]):
            for future in [self.link.do(ask(worker)) for worker in group]:
                with contextlib.suppress(Lost):
                    if (found := future.result()) is not None:
                        yield found


class ClusterReader(Reader):
    """A lane has already judged what lies outside the project."""

    def observe(self, tokens: Tokens, moved: list[str]) -> Observed:
        found: Observed = {}
        rest: Tokens = {}
        for key, token in tokens.items():
            if key[0] == SETTLED:
                found[key[1:]] = token
            elif key[0] == "w":
                found[token[0]] = token[1]
            elif key[0] == MOVED:
                moved.append(key[1:])
            else:
                rest[key] = token
        return found | super().observe(rest, moved)


class ClusterManifests(Manifests):
    def __init__(self, world: ClusterWorld, code: Callable[[str | bytes], Manifest], traced: Callable[[Node], bool]):
        super().__init__(world, code, traced)
        self._facts = world.facts
        self.caller = variables.replaced(self.caller, variables.WORKERS, world.facts.variables)
        self._base = environment.base(self.caller)
        self.hardware: dict[str, dict[str, str]] = {}  # what a task's key says of the worker that is to run it

    def of(self, node: Node) -> Manifest:
        found = super().of(node)
        if hardware := {name: state for name, state in self._facts.hardware.items() if name in found}:
            self.hardware[node.name] = hardware
        return {**found, **hardware, "the platform": self._facts.platform}
