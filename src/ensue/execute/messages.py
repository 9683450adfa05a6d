"""What a Python process of Ensue's is told to import, and what it replies. Both travel as dicts of builtins."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

# A host that gets this, in place of a worker's process id, sends it back on the descriptor that came too.
PING = "ping"
FORK_AHEAD = "fork ahead"  # A launcher that gets this as a request forks the process for its next one.


class PreludeStep(NamedTuple):
    """A statement that imports a library or sets one up: see `frontends.prelude`."""

    text: str
    module: str  # The project's module in which it stands, with that module's path and the line.
    path: str
    line: int
    is_import: bool = True  # Otherwise it is a setting, which must be made only once.


class Source(NamedTuple):
    """What to import: the keys of `Job.source`."""

    params: dict[str, Any]  # The parameters that were given.
    made: list[str]  # The paths that tasks make, which `glob` leaves out.
    payload: bytes  # What `ensue.run` sent, if anything: see `graph.payload`.
    named: bool  # Whether to import the build file.
    plan: str  # Where to write the plan. It is empty if the plan is known.
    state: Sequence[str] = ()  # The declared state, which `glob` leaves out too.
    quoted: Sequence[str] = ()  # The parameters whose text comes from a file, and so is not a number or a boolean.
    # For a library host, which imports nothing of the project's: the fields of each `PreludeStep`.
    prelude: Sequence[tuple[Any, ...]] | None = None
    # For a fork of a library host: the digests of the files that the prelude came from, and the statements it has done.
    read: dict[str, str] = {}
    left_out: dict[str, list[int]] = {}


class Reply(TypedDict, total=False):
    """The keys of `Report.reply`. Each is there only where it applies."""

    done: bool  # The job succeeded.
    error: str  # Why it did not.
    mistake: bool  # The error is a `Mistake`.
    value: tuple[Any, ...]  # The fields of a function's `records.Value`.
    file: str  # Where the value's bytes are, unless they are in it.
    codes: dict[str | bytes, tuple[Any, ...]]  # For a "code" job: see `function.fingerprints`.
    shown: tuple[bool, str]  # For a "show" job: see `job.text_of`.
    observed: dict[str, dict[str, Any]]  # What only the interpreter could observe, by phase.
    audit: tuple[Any, ...]  # Where nothing is traced, what Python's audit hooks saw.
    debugged: bool  # It stopped at a breakpoint, where the user may have changed its result.
    pickles: bool  # The task loaded the code for pickled values, so later ones probably will.
    libraries_are_usable: bool  # From a library host: a fork of it is as good as a fresh interpreter.
    drawn_from: list[str]  # From a library host: the modules whose global generator the libraries have used.
    bundle: tuple[Any, ...]  # The engine adds this to a library host's reply: see `observe.bundles`.
    stamp: str  # The engine adds this too: see `frontends.libraries.LibraryHost`.
    failed_once: bool  # And this, if it cannot be used and is to be tried a second time.
    start_cold: bool  # From a fork of a library host: a fresh interpreter might have done otherwise.
    will_be_forked: bool  # From a host or a library host that can be used.
    has_fork_handlers: bool  # With that: the project's code runs in it at each fork.
    has_functions: bool  # From a host: some of the tasks are functions.
    needs_ptrace: bool  # Its worker adds this if it was traced by notifications, and cannot be forked because of that.
    unforkable: bool  # The import left something that a fork would lose, so each task must import by itself.
