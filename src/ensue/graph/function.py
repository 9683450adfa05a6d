"""`@task`: a function whose calls declare tasks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CoroutineType
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, cast, overload

from ensue.errors import Mistake
from ensue.graph import options as known
from ensue.graph.arguments import Output, State, Variable, copy_arguments
from ensue.graph.context import current, task_named
from ensue.graph.handle import Handle

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Changes:
    """Which files of a task's `Path` arguments differ from its last run. Annotate a parameter with it to get one."""

    def __init__(self, added: Any = (), modified: Any = (), removed: Any = (), incremental: bool = False) -> None:
        self.added = [Path(path) for path in added]
        self.modified = [Path(path) for path in modified]
        self.removed = [Path(path) for path in removed]
        self.incremental = incremental

    def __repr__(self) -> str:
        return f"Changes({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class Task(Generic[P, R]):
    __wrapped__: Callable[P, R]
    _positional: tuple[str, ...] | None = None  # Once it has been called: its parameters, if none needs its name.

    def __init__(self, function: Callable[P, R], settings: dict[str, Any]) -> None:
        if not callable(function) or isinstance(function, Task):
            raise Mistake(f"@task takes one plain function, not {function!r}; give options by name, as in name=...")
        functools.update_wrapper(self, function, updated=())
        self.settings = settings
        named = _innermost(function)
        self.label: str = getattr(named, "__name__", type(named).__name__).strip("<>")
        self._stem = f"{getattr(named, '__module__', '')}:{getattr(named, '__qualname__', self.label)}"
        # A function made while a task runs exists in no other process, so it travels as a pickle.
        self.local = current.running and not _importing()
        self._register()

    def _register(self) -> None:
        self.token = self._stem
        count = 1
        while current.tasks.setdefault(self.token, self) is not self:
            count = max(count + 1, len(current.tasks) if count > 50 else 0)
            self.token = f"{self._stem}#{count}"
        if self.local:
            from ensue.values import digest_of

            self.token = f"{self._stem}#{digest_of(self.__wrapped__, _by_reference)[:16]}"

    @functools.cached_property
    def signature(self) -> Any:
        import inspect

        if sys.version_info >= (3, 14):  # An annotation may name what only a type checker knows.
            import annotationlib

            return inspect.signature(self.__wrapped__, annotation_format=annotationlib.Format.FORWARDREF)
        return inspect.signature(self.__wrapped__)

    @functools.cached_property
    def traits(self) -> dict[str, Any]:
        """What the annotations say: which parameter takes `Changes`, and whether it returns nothing."""
        found: dict[str, Any] = {}
        for name, parameter in self.signature.parameters.items():
            note = parameter.annotation
            if note is Changes or (isinstance(note, str) and note.strip("'\"").rpartition(".")[2] == "Changes"):
                found["changes"] = name
        if self.signature.return_annotation in (None, "None"):
            found["void"] = True
        return found

    @functools.cached_property
    def _callers_signature(self) -> Any:
        kept = [one for name, one in self.signature.parameters.items() if name != self.traits.get("changes")]
        if all(one.kind <= one.POSITIONAL_OR_KEYWORD for one in self.signature.parameters.values()):
            self._positional = tuple(self.signature.parameters)
        return self.signature.replace(parameters=kept)

    # An argument may be a handle in place of its value, so arguments have no types here.
    @overload
    def __call__(self: Task[P, None], *args: Any, **kwargs: Any) -> Handle[Any]: ...  # Its outputs are its result.
    @overload
    def __call__(self: Task[P, Handle[T]], *args: Any, **kwargs: Any) -> Handle[T]: ...
    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> Handle[R]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Handle:
        parameters = self.signature.parameters
        given = {
            name: value
            for name, value in self._bound(args, kwargs)
            # Other defaults count as code. These have to be arguments to do their work.
            if value is not parameters[name].default or _is_declarable(value)
        }
        settings = {**self.traits, **self.settings}
        after = settings.pop("after", None)
        handle = Handle(self, copy_arguments(given), settings)
        return handle.options(after=after) if after is not None else handle

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        """Return each parameter of a call with its value."""
        signature, names = self._callers_signature, self._positional
        if names and len(names) == len(args) and not kwargs and "changes" not in self.traits:
            return zip(names, args, strict=True)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Mistake(f"this call does not fit {self.label}{signature}: {error}") from None
        bound.apply_defaults()
        return bound.arguments.items()  # type: ignore[no-any-return]

    def invoke(self, arguments: dict[str, Any]) -> R:
        if tuple(arguments) == self._positional:  # The general way touches dozens of pages, which a fork must copy.
            result: R = cast(Any, self.__wrapped__)(*arguments.values())
        else:
            import inspect

            bound = inspect.BoundArguments(self.signature, arguments)
            bound.apply_defaults()
            result = self.__wrapped__(*bound.args, **bound.kwargs)
        if isinstance(result, CoroutineType):
            import asyncio

            return asyncio.run(result)  # type: ignore[no-any-return]
        return result

    def __repr__(self) -> str:
        return f"<task function {self.label}>"

    def __reduce__(self) -> Any:
        if not self.local and (current.hosted or _is_importable(self)):
            return task_named, (self.token,)
        state = {name: vars(self)[name] for name in ("__wrapped__", "settings", "label", "_stem", "local", "token")}
        return object.__new__, (Task,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self.local:
            self._register()

    def __ensue_reach__(self, names: frozenset[str]) -> object:
        """Code that calls a task only declares it, so the body is not within its reach."""
        defaults = [(name, int(one.kind), one.default) for name, one in self.signature.parameters.items()]
        declared = [
            (*head, value if _is_declarable(value) else value is self.signature.empty) for *head, value in defaults
        ]
        return self.token, declared, self.traits, self.settings, self.__wrapped__ if "__wrapped__" in names else None


def _by_reference(value: object) -> str | None:
    return value.ident if isinstance(value, Handle) else value._stem if isinstance(value, Task) else None


def _is_declarable(value: object) -> bool:
    if type(value) in (list, tuple):
        return any(map(_is_declarable, value))  # type: ignore[call-overload]
    return isinstance(value, Path | Output | State | Variable | Handle)


def _innermost(function: Any) -> Any:
    """Find the function that a partial, or a decorator without `functools.wraps`, hides."""
    for _ in range(20):
        if isinstance(function, functools.partial):
            function = function.func
            continue
        code = getattr(function, "__code__", None)
        if code is None or "<locals>" not in function.__qualname__ or not code.co_flags & 0x0C:
            break
        cells = [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)[-8:]]
        inner = [one for one in cells if hasattr(one, "__code__")]
        if len(inner) != 1:
            break
        function = inner[0]
    return function


def _importing() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_call_with_frames_removed":
        frame = frame.f_back
    return frame is not None


def _is_importable(task: Task[..., Any]) -> bool:
    module, _, name = task.token.partition(":")
    return module != "__main__" and getattr(sys.modules.get(module), name, None) is task


@overload
def task(function: Callable[P, R], /, **options: Unpack[known.TaskOptions]) -> Task[P, R]: ...
@overload
def task(**options: Unpack[known.TaskOptions]) -> Callable[[Callable[P, R]], Task[P, R]]: ...
def task(function: Any = None, /, **options: Any) -> Any:
    """Make a function a task: calling it declares work and returns a `Handle`."""
    settings = {name: value for name, value in known.checked(options).items() if value is not None}
    return Task(function, settings) if function is not None else lambda function: Task(function, settings)
