"""A declared task, which stands for its result."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Protocol, Self, TypeVar, Unpack, cast

from ensue import spec
from ensue.errors import Mistake, suggestion
from ensue.fingerprint.digest import of_data
from ensue.graph import options as known
from ensue.graph.context import caller, current, task_named
from ensue.graph.order import MAX_TASKS, upstream

if TYPE_CHECKING:
    import typing_extensions

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)  # A bare `Handle` is a `Handle[Any]`.
else:
    T_co = TypeVar("T_co", covariant=True)

_PART, _GATHER = "ensue.graph.builtin:_part", "ensue.graph.builtin:_gather"
_OPTIONAL_PART = "ensue.graph.builtin:_optional_part"


class TaskFunction(Protocol):
    """What `@task` makes of a function."""

    label: str
    token: str  # The name by which another process finds it.
    local: bool  # It was defined inside a task, and so has no such name.
    settings: dict[str, Any]


class Arguments:
    """The arguments of one call, and what they declare. `graph.arguments` fills this in, and explains the tree."""

    def __init__(self, command: bool) -> None:
        self.command = command
        self.tree: dict[str, Any] = {}
        self.fixed: dict[str, str] = {}  # Their part of the manifest.
        self.inputs: list[tuple[str, str]] = []
        self.outputs: list[spec.Output] = []
        self.state: list[str] = []
        self.variables: list[spec.VariableArgument] = []
        self.needs: list[tuple[str, Handle]] = []
        self.blobs: dict[str, bytes] = {}
        self.refs: list[str] = []

    def described(self) -> dict[str, str]:
        """Return a few words for each argument, by which people can tell calls apart."""
        return {name: self.describe(node) for name, node in self.tree.items()}

    def describe(self, node: Any) -> str:
        if type(node) is not tuple:
            text = str(node)
            for secret in current.secrets:
                text = text.replace(secret, "…")
            return text
        if node[0] == "path":
            return str(node[1])
        if node[0] == "env":
            return f"${node[2]}"
        if node[0] == "handle":
            need = self.needs[node[1]][1]
            return str(need.settings.get("name") or need.label)
        if node[0] in ("value", "words"):
            return str(node[1][:8])
        return ",".join(map(self.describe, node[-1][:8]))


class HiddenHandle(Mistake):
    """A handle was met where only a finished value will do."""


class Handle(Generic[T_co]):
    """What calling a task gives. Pass it to other tasks, return it from one, or give it to `ensue.run`.

    Besides the users' options, `settings` may hold some for kinds of task: `hidden` (left out of reports unless it
    fails), `label` (the stem of its name), `reports` (names of the tasks that it stands for, which share its outcome),
    `details` (a line for `why`, `graph` and `report`) and `explains` (when its result changes, those who use it give
    its reasons as theirs).
    """

    def __init__(self, action: str | TaskFunction, arguments: Arguments, settings: dict[str, Any]) -> None:
        self.action = action
        self.arguments = arguments
        self.settings = settings
        if current.folder:
            self.settings = {"cwd": current.folder, **settings, "folder": current.folder}
        self.after: list[Handle] = []
        self.where = caller()
        self.planned = False  # it is part of the plan, so an extension may refer to it without repeating it
        self._ident = ""
        current.handles.append(self)
        if len(current.handles) > MAX_TASKS and current.hosted:
            raise Mistake(f"over {MAX_TASKS:,} tasks are declared; if no loop is endless, give each task more work")

    def options(self, **options: Unpack[known.TaskOptions]) -> Self:
        """Set options of this task, and return it."""
        for name, value in known.checked(options).items():
            if name == "after":
                earlier = list(value) if isinstance(value, list | tuple) else [value] if value is not None else []
                if not all(isinstance(one, Handle) for one in earlier):
                    raise Mistake(f"the option after is {value!r}, but must be a handle or a list of handles")
                self.after = earlier
            elif value is None:
                self.settings.pop(name, None)
            else:
                self.settings[name] = value
        self._ident = ""
        return self

    def become(self, other: Handle) -> None:
        """Do the work of a task that was declared for the purpose, and which leaves the graph. Options are kept."""
        self.settings = {**other.settings, "label": self.label, **self.settings}
        self.action, self.arguments, self._ident = other.action, other.arguments, ""
        other.settings = {"replaced": True}

    @property
    def label(self) -> str:
        if "label" in self.settings:
            return str(self.settings["label"])
        if not isinstance(self.action, str):
            return self.qualified(self.action.label)
        if self.arguments.outputs:
            return self.arguments.outputs[0][1]
        return self.qualified(next((word for word in self.action.split() if "=" not in word), "sh").rpartition("/")[2])

    def qualified(self, name: str) -> str:
        """Put the folder of its sub-project, if it has one, before a name."""
        return f"{self.settings['folder']}/{name}" if "folder" in self.settings else name

    @property
    def needs(self) -> list[Handle]:
        return [handle for _, handle in self.arguments.needs]

    @property
    def ident(self) -> str:
        """Digest of the declaration: equal declarations are one task."""
        if not self._ident:
            for handle in upstream([self], lambda one: [need for need in one.needs if not need._ident]):
                action = handle.action if isinstance(handle.action, str) else (handle.action.token,)
                needs = [need._ident for need in handle.needs]
                handle._ident = of_data((action, handle.arguments.tree, needs, sorted(handle.settings.items())))[:32]
        return self._ident

    def __getitem__(self, key: Any) -> Handle:
        """Declare the task that takes one part of this one's result."""
        outputs = {output.leaf: output.path for output in self.arguments.outputs}
        if isinstance(self.action, str) and len(outputs) > 1:
            if key not in outputs:
                raise Mistake(f"'{self.label}' has no output {key!r}.{suggestion(str(key), outputs)}")
            if not self._may_fail:
                with current.within(""):
                    return cast(Handle, task_named(_GATHER)(Path(outputs[key])))
        with current.within(""):
            part = cast(Handle, task_named(_OPTIONAL_PART if self._may_fail else _PART)(self, key))
        part.settings["label"] = f"{self.label[:60]}[{key!r}]"
        return part

    @property
    def _may_fail(self) -> bool:
        """Whether it is an optional task, or a part of one."""
        if self.settings.get("optional"):
            return True
        return not isinstance(self.action, str) and self.action.token == _OPTIONAL_PART

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={text}" for name, text in self.arguments.described().items())
        if isinstance(self.action, str):
            call = f"sh({self.action!r}, {shown})" if shown else f"sh({self.action!r})"
        else:
            call = f"{self.action.label}({shown})"
        return f"<task {self.settings.get('name', self.label)}: {call} at {self.where}; ensue.run gives its value>"

    def _too_early(self, *_: object) -> NoReturn:
        raise Mistake(
            f"'{self.label}' has not run yet, so its handle has no value to use here. Pass the handle to a task, "
            "which receives the value and may return more handles"
        )

    __bool__ = __iter__ = __len__ = __fspath__ = __int__ = __float__ = __lt__ = __gt__ = __le__ = __ge__ = _too_early
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _too_early

    def __format__(self, _: str) -> str:
        return self._too_early() if current.hosted else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not current.sending:
            raise HiddenHandle(
                f"the handle of '{self.label}' is inside an object that Ensue cannot look into; put it in a list, "
                "tuple, dict or dataclass"
            )
        return object.__new__, (type(self),), {**self.__dict__, "_ident": ""}

    def __ensue_reach__(self, names: frozenset[str]) -> str:
        return self.ident
