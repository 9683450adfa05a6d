"""A declared task, as data. Frontends make these, and the engine needs nothing else to know what a task is."""

from typing import Any, NamedTuple

from ensue.records import Manifest

_SUBMITTERS = frozenset("srun salloc sbatch qrsh qsub bsub ssh kubectl".split())


class Command(NamedTuple):
    text: str


class Function(NamedTuple):
    reference: str | bytes  # Its token; or its pickle, if a running task defined it.


Action = Command | Function


class Output(NamedTuple):
    """A declared output. A *leaf* names a place in the arguments, such as `objects.3`."""

    leaf: str
    path: str
    is_folder: bool
    resume: bool = False
    temporary: bool = False


class VariableArgument(NamedTuple):
    """What `env` declares."""

    leaf: str
    name: str
    default: str | None
    secret: bool


class Resources(NamedTuple):
    """What a task reserves while it runs."""

    cpus: int = 1
    memory: int = 0
    gpus: int = 0
    pools: tuple[tuple[str, int], ...] = ()


class Options(NamedTuple):
    """The options that docs/reference.md lists, and what follows from the declaration."""

    default: bool = True
    after: tuple[str, ...] = ()  # Idents.
    always: bool = False
    effect: bool = False  # It has no outputs and no result worth keeping.
    cache: bool = True
    env: list[str] | dict[str, str] = []
    cwd: str = "."
    wrap: list[str] = []
    cpus: int | None = None
    memory: int = 0
    later_memory: list[int] = []  # For the second try, the third, and so on. The last holds for any further ones.
    gpus: int | None = None
    timeout: float = 0.0
    retries: int = 0
    ignore: list[str] = []
    trace: bool = True
    # It comes from Ninja or `ensue do`, whose rules are looser. A missing input or output makes it due and does not
    # fail it, and it may use the files of a task that it does not depend on.
    lenient: bool = False
    merged: bool = False  # Its two streams share one pipe, and what it prints is not its result.
    depfile: str = ""
    transient: list[str] = []  # Files that its command writes, and that are removed as soon as it has succeeded.
    state: list[str] = []  # The paths that were passed as `state`.
    changes: str = ""  # The parameter that takes `Changes`.
    resources: dict[str, int] = {}  # How much it takes of each named pool.
    optional: bool = False
    interactive: bool = False
    service: bool = False
    folder: str = ""  # The sub-project that declared it.

    @property
    def set_variables(self) -> dict[str, str]:
        """The variables to which the option `env` gives values."""
        return self.env if isinstance(self.env, dict) else {}

    @property
    def submitter(self) -> str:
        """The program in `wrap` that hands the task to another machine, if there is one."""
        program = self.wrap[0].rpartition("/")[2] if self.wrap else ""
        return program if program in _SUBMITTERS else ""

    @property
    def counted_variables(self) -> list[str]:
        """The names and patterns that the option `env` lists."""
        return self.env if isinstance(self.env, list) else []


class Traits(NamedTuple):
    """What a kind of task says about one of its tasks. docs/extending.md explains them."""

    hidden: bool = False
    reports: list[str] = []
    details: str = ""
    about: str = ""  # The first line of its function's docstring.
    explains: bool = False
    cpu_features: bool = False
    device: bool = False


class TaskSpec(NamedTuple):
    name: str
    ident: str  # The digest of the declaration, by which other tasks refer to it.
    action: Action
    tree: dict[str, Any] = {}  # The arguments: see `graph.arguments`.
    fixed: Manifest = {}  # The part of the manifest that the declaration settles.
    inputs: list[tuple[str, str]] = []  # Leaf and path.
    outputs: list[Output] = []
    variables: list[VariableArgument] = []
    needs: list[tuple[str, str]] = []  # Leaf and ident.
    blobs: list[str] = []  # The digests of the packed values in the tree.
    refs: list[str] = []  # The project's code that those values name.
    options: Options = Options()
    traits: Traits = Traits()
    where: str = ""  # File and line.

    @property
    def output_folders(self) -> list[str]:
        return [output.path for output in self.outputs if output.is_folder]
