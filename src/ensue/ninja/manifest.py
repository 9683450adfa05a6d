"""What a build file says, with every variable evaluated.

Paths are canonical, and relative ones start from the folder in which Ninja runs. All text is decoded as file names are,
so `os.fsencode` gives back the bytes of the file.
"""

from __future__ import annotations

CONSOLE_POOL = "console"


class Edge:
    """One `build` statement. Edges compare by identity, and only a dyndep file changes one after parsing."""

    __slots__ = (
        "rule", "is_phony", "file", "line",
        "outputs", "implicit_outputs", "inputs", "implicit_inputs", "order_only_inputs", "validations",
        "command", "description", "depfile", "deps", "msvc_deps_prefix", "rspfile", "rspfile_content",
        "pool", "generator", "restat", "dyndep",
    )  # fmt: skip

    def __init__(self, rule: str, is_phony: bool, file: str, line: int) -> None:
        self.rule = rule
        self.is_phony = is_phony  # A subninja may give the name `phony` to a rule of its own.
        self.file = file
        self.line = line

        self.outputs: list[str] = []  # those in `$out`
        self.implicit_outputs: list[str] = []
        self.inputs: list[str] = []  # those in `$in`
        self.implicit_inputs: list[str] = []
        self.order_only_inputs: list[str] = []
        self.validations: list[str] = []

        # Each of these is empty if it is not set.
        self.command = ""
        self.description = ""
        self.depfile = ""  # as written, not canonical
        self.deps = ""  # "gcc" or "msvc"; Ninja refuses any other value only after the command has run
        self.msvc_deps_prefix = ""
        self.rspfile = ""  # as written, not canonical
        self.rspfile_content = ""
        self.pool = ""
        self.generator = False
        self.restat = False
        self.dyndep = ""  # one of the edge's inputs

    @property
    def name(self) -> str:
        """Its first output, after which its task is named."""
        return (self.outputs or self.implicit_outputs)[0]

    def all_outputs(self) -> list[str]:
        """Return the explicit and then the implicit outputs. There is at least one."""
        return self.outputs + self.implicit_outputs

    def all_inputs(self) -> list[str]:
        """Return the explicit, the implicit and then the order-only inputs."""
        return self.inputs + self.implicit_inputs + self.order_only_inputs

    def may_be_phony_cycle(self) -> bool:
        """Tell whether the edge has the form that `-w phonycycle` applies to."""
        return self.is_phony and len(self.outputs) == 1 and not self.implicit_outputs and not self.implicit_inputs

    def __repr__(self) -> str:
        return f"<Edge {' '.join(self.all_outputs())}: {self.rule}>"


class Manifest:
    """A build file, together with all that it includes."""

    def __init__(self) -> None:
        self.edges: list[Edge] = []
        self.producers: dict[str, Edge] = {}  # the edge of each output
        self.paths: dict[str, None] = {}  # every path that an edge names, as an ordered set
        self.defaults: list[str] = []
        self.pools: dict[str, int] = {CONSOLE_POOL: 1}  # their depths; 0 means no limit
        self.rules: dict[str, str | None] = {}  # the top scope's rules, with their unevaluated descriptions
        self.builddir = ""
        self.required_version = ""
        self.files: list[str] = []  # the build files that were read, each once, as they were named
        self.pending_dyndeps: dict[str, list[Edge]] = {}  # the dyndep files not yet loaded, and the edges of each

    def consumers(self) -> dict[str, list[Edge]]:
        """Return the edges that have each path as an input. This goes through all edges, so keep the result."""
        consumers: dict[str, list[Edge]] = {}
        for edge in self.edges:
            for path in edge.all_inputs():
                consumers.setdefault(path, []).append(edge)
        return consumers
