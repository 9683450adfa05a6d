from pathlib import Path

import jax
import numpy as np
import pytest

from ensue import values
from ensue.graph import builtin
from ensue.graph.arguments import build
from ensue.graph.context import current
from ensue.graph.freeze import lowered, reachable, specs_of


class Bench:
    """Lowers what a test has declared and calls the resulting tasks in this process, which saves importing JAX anew."""

    def __init__(self, root):
        self.root = root

    def file(self, name, array):
        np.save(self.root / name, array)
        return name

    def plan(self):
        self.handles = lowered(list(current.handles))
        current.handles.clear()
        return {spec.name: spec for spec in specs_of(self.handles)[0]}

    def tasks(self):
        """Return what each task that runs by default reports for."""
        specs = self.plan().items()
        return {name: spec.traits.reports for name, spec in specs if spec.options.default}

    def value(self, *goals):
        goal = builtin.gather(goals if len(goals) > 1 else goals[0])
        self.plan()
        results = {}
        for handle in reachable([goal], self.handles):
            if handle.ident not in results:
                results[handle.ident] = self._call(handle, results)
        return results[goal.ident]

    def _call(self, handle, results):
        def leaf(node):
            if node[0] == "handle":
                return results[handle.needs[node[1]].ident]
            return Path(node[1]) if node[0] == "path" else values.unpack(handle.arguments.blobs[node[1]])

        x64 = jax.config.jax_enable_x64
        try:
            result = handle.action.invoke({name: build(node, leaf) for name, node in handle.arguments.tree.items()})
        finally:
            jax.config.update("jax_enable_x64", x64)  # A real task has a process of its own.
        if result is None and handle.arguments.outputs:
            return Path(handle.arguments.outputs[0][1])
        return values.unpack(b"".join(values.pack(result).chunks))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(current, "cache_dir", str(tmp_path / "cache"))
    monkeypatch.setattr(current, "handles", [])
    monkeypatch.setattr(current, "_root", str(tmp_path))
    yield Bench(tmp_path)
    jax.config.update("jax_enable_x64", False)
