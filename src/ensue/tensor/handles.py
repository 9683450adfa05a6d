"""The handle of a step of a tensor program, and the options that only such steps have."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any

from ensue import Handle, extension
from ensue.errors import Mistake
from ensue.extension import Task, Traits
from ensue.tensor import config, sharding

_OWN_OPTIONS = ("keep", "shard")
LONGEST_LABEL = 60  # characters of a step's name that go into the name of a task made for it


class Kind(enum.StrEnum):
    """What a step is."""

    OP = "op"
    HOST = "host"  # an op with host=True
    PART = "part"  # handle[key]
    STOP = "stop"  # tensor.stop_gradient
    LOAD = "load"
    RESTORE = "restore"  # tensor.load with like=
    SAVE = "save"
    GRAD = "grad"
    CALL = "call"
    EXPORT = "export"
    # These come into a program from outside.
    TASK = "task"
    FILE = "file"
    GIVEN = "given"  # an array or a variable among the arguments


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Check the options of any task, and `keep` and `shard`. None stands for an option that is not set."""
    checked = extension.checked_options({name: value for name, value in options.items() if name not in _OWN_OPTIONS})
    if "keep" in options:
        if not isinstance(options["keep"], bool | None):
            raise Mistake(f"the option keep is {options['keep']!r}, but must be True or False")
        checked["keep"] = options["keep"] or None
    if "shard" in options:
        checked["shard"] = None if options["shard"] is None else sharding.checked(options["shard"])
    return checked


class TensorHandle(extension.CustomHandle):
    """Stands for the result of an op, or of one of the functions in `declare`."""

    def __init__(
        self, kind: Kind, arguments: dict[str, Any], traits: Traits, function: Task[..., Any] | None = None
    ) -> None:
        super().__init__(arguments, traits, function)
        self.kind = kind
        self.length: int | None = None  # Only the gradients for a list of variables have one before they are traced.
        self.jax_settings: dict[str, Any] | None = None  # those of the sender, if it came from another process

    def options(self, **options: Any) -> TensorHandle:
        options = checked_options(options)
        for name in _OWN_OPTIONS:
            if name not in options:
                continue
            if self.kind in (Kind.SAVE, Kind.EXPORT) or (name == "shard" and self.kind is Kind.HOST):
                raise Mistake(f"the option {name} does not apply to '{self.label}'; give it to an op")
            self.set_own_option(name, options.pop(name))
        super().options(**options)
        return self

    def __getitem__(self, key: Any) -> Handle:
        shown = key.label if isinstance(key, Handle) else key
        traits = Traits(hidden=True, label=f"{self.label[:LONGEST_LABEL]}[{shown!r}]")
        return TensorHandle(Kind.PART, {"whole": self, "key": key}, traits, extension.part).options(default=False)

    def __iter__(self) -> Iterator[Handle]:  # type: ignore[override]
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:  # type: ignore[override]
        if self.length is None:
            raise Mistake(f"the result of '{self.label}' cannot be unpacked; pick its parts, as in result[0]")
        return self.length

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`ensue.run` pickles handles to send them. The script's JAX settings go with them."""
        make, arguments, state = super().__reduce_ex__(protocol)
        return make, arguments, {**state, "jax_settings": self.jax_settings or config.current()}


def is_tensor_step(handle: Handle) -> bool:
    """Tell whether a handle is a step of a tensor program. One that was given a value by `feed` no longer is."""
    return isinstance(handle, TensorHandle) and not handle.fed
