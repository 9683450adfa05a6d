"""All that is known about a task before it runs. Its digest is the key, and the difference of two gives the reasons."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from functools import cached_property

from ensue import paths
from ensue.engine import machine
from ensue.engine.graph import Node
from ensue.engine.world import SET, World
from ensue.errors import Mistake, suggestion
from ensue.execute import environment
from ensue.fingerprint.certificate import caller_value, variable_state
from ensue.fingerprint.digest import of_data
from ensue.fingerprint.files import FOLDER, MISSING, SPECIAL, UNREADABLE
from ensue.records import Manifest

_PLATFORM = f"{sys.platform} {os.uname().machine}"


def key_of(manifest: Manifest) -> str:
    # The tag keeps later formats from colliding with this one.
    return of_data(("task/1", sorted(manifest.items())))


def inputs_of(node: Node, world: World) -> Iterator[tuple[str, str, bool]]:
    """Yield the leaf name and path of each file or folder that a task is given, and whether it must exist."""
    for leaf, path in node.spec.inputs:
        yield leaf, path, True
    if node.spec.needs:
        for (leaf, _), need in zip(node.spec.needs, world.graph.needed(node), strict=True):
            source = need.source
            if source.record and source.record.entry.value:
                yield from ((leaf, paths.normal(path, world.root), False) for path in source.record.entry.value.paths)
            else:
                yield from ((leaf, path, False) for _, path, _, _ in source.spec.outputs)


def missing_input(node: Node, leaf: str, path: str, world: World) -> Mistake:
    subject = f"{node.spec.where}: {path}, the input {leaf} of '{node.name}',"
    if os.path.islink(path):
        return Mistake(f"{subject} is a link that leads nowhere; mend or remove it")
    folder = os.path.dirname(path) or "."
    near = [paths.child(folder, name.rstrip("/")) for name in (world.files.listing(folder)[1] or ())[:5000]]
    hint = suggestion(path, [*near, *list(world.graph.makers.files)[:5000]]) or " Create it, or declare it with out()."
    return Mistake(f"{subject} does not exist and no task makes it.{hint}")


def _mentioned(node: Node) -> tuple[str, ...]:
    if not node.spec.command or "$" not in (text := str(node.spec.action)):
        return ()
    from ensue.execute.shell import mentioned

    return mentioned(text)


class Manifests:
    def __init__(self, world: World, code: Callable[[str | bytes], Manifest], traced: Callable[[Node], bool]) -> None:
        self._world, self._code, self._traced = world, code, traced
        self.caller = environment.callers()
        self._base = environment.base(self.caller)

    @cached_property
    def base_set(self) -> str:
        """A stand-in for the base variables, so that each task need not list them in the certificate."""
        names = sorted(environment.COUNTED)
        return self._world.history.intern({"v" + name: variable_state(os.environ.get(name)) for name in names})

    @cached_property
    def _counted(self) -> Manifest:
        self._world.set_differences(self.base_set)
        counted = {name: value for name, value in self._base.items() if name in environment.COUNTED}
        return {f"variable {name}": variable_state(self._portable(value)) for name, value in counted.items()}

    def _portable(self, value: str) -> str:
        parts = value.split(os.pathsep)
        return os.pathsep.join(self._world.places.portable(os.path.normpath(p)) if p[:1] == "/" else p for p in parts)

    def named_variables(self, node: Node) -> list[str]:
        """Return the variables that a task gets besides the base set, because it names them."""
        names = list(_mentioned(node))
        if isinstance(wanted := node.spec.options.get("env"), list):
            from fnmatch import fnmatchcase

            for pattern in wanted:
                if "*" in pattern or "?" in pattern:
                    self._world.deps["\0" + pattern] = variable_state(caller_value(pattern))
                    names += sorted(name for name in self.caller if fnmatchcase(name, pattern))
                else:
                    names.append(pattern)
        handed_on = () if "gpus" in node.spec.options else ("CUDA_VISIBLE_DEVICES",)
        return [name for name in names if name not in environment.NEVER or name in handed_on]

    def env(self, node: Node) -> dict[str, str]:
        own = node.spec.options.get("env")
        named = {name: self.caller[name] for name in self.named_variables(node) if name in self.caller}
        return {**self._base, **named, **own} if isinstance(own, dict) else {**self._base, **named}

    def of(self, node: Node) -> Manifest:
        world, spec = self._world, node.spec
        found = {
            **spec.fixed,
            **self._counted,
            "the platform": _PLATFORM,
            "tracing": "on" if self._traced(node) else "off",
        }
        world.deps[SET + self.base_set] = None
        if not spec.command:
            found["the Python version"] = sys.version.partition(" ")[0]
            for action in (spec.action, *("=" + ref for ref in spec.refs)):
                found |= self._code(action)
        if spec.needs:
            for (leaf, _), need in zip(spec.needs, world.graph.needed(node), strict=True):
                value = need.source.record and need.source.record.entry.value
                if value:
                    found[f"argument {leaf}"] = value.digest[:32]
                    for ref in value.refs:
                        found |= self._code("=" + ref)
                elif len(need.source.spec.outputs) > 1:
                    found[f"argument {leaf}"] = of_data([one[:2] for one in need.source.spec.outputs])[:32]
        for leaf, path, required in inputs_of(node, world):
            state = found[f"input {leaf} ({path})"] = world.content(path)
            if state == FOLDER:
                found[f"input {leaf} ({path})"] = "d:" + world.history.intern(world.tree(path))
            elif required and state == MISSING:
                raise missing_input(node, leaf, path, world)
            elif required and state in (SPECIAL, UNREADABLE) and path != os.devnull:
                raise Mistake(
                    f"{spec.where}: the input {path} is not a file that can be read; check its kind and permissions"
                )
        if spec.variables or spec.options or world.ignores() or (spec.command and "$" in str(spec.action)):
            self._variables(node, found)
        if spec.options.get("cpu_features") or (spec.command and "=native" in str(spec.action)):
            found["the processor"] = machine.features()
        if spec.options.get("device"):
            world.variable("CUDA_VISIBLE_DEVICES")
            found["the device"] = str(machine.gpu_kinds()[:1] if machine.gpus() else [])
        return found

    def _variables(self, node: Node, found: Manifest) -> None:
        world, options = self._world, node.spec.options
        secret = {name for _, name, _, is_secret in node.spec.variables if is_secret}
        own = options["env"] if isinstance(options.get("env"), dict) else ()
        for name in self.named_variables(node):
            only_passed = name in environment.WHERE_OR_WHO and name not in _mentioned(node)
            if name not in secret and name not in own and not only_passed:
                world.variable(name)
                found[f"variable {name}"] = variable_state(self.caller.get(name))
        ignored = [pattern[1:] for pattern in world.ignores() if pattern[0] == "$"]
        for leaf, name, default, _ in node.spec.variables:
            if name not in secret and name not in ignored:
                value = world.variable(name)
                found[f"variable {name} (argument {leaf})"] = variable_state(default if value is None else value)
        if ignored:
            from fnmatch import fnmatchcase

            for name in [name for name in found if any(fnmatchcase(name, f"variable {one}") for one in ignored)]:
                del found[name]
        if settings := [one for one in world.ignores() if one not in options.get("ignore", ())]:
            found["the setting ignore"] = of_data(settings)[:32]
