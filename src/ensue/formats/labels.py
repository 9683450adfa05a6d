"""The labels of a manifest. They are part of every key, so their spelling must not change."""

from __future__ import annotations

COMMAND = "the command"
STRUCTURE = "the structure of the arguments"
PLATFORM = "the platform"
TRACING = "tracing"
PYTHON = "the Python version"
PROCESSOR = "the processor"
DEVICE = "the device"
IGNORE = "the setting ignore"

_INPUT, _OUTPUT, _ARGUMENT, _VARIABLE, _STATE = "input ", "output ", "argument ", "variable ", "the state "


def of_input(leaf: str, path: str) -> str:
    return f"{_INPUT}{leaf} ({path})"


def of_output(leaf: str, path: str) -> str:
    return f"{_OUTPUT}{leaf} ({path})"


def of_argument(leaf: str) -> str:
    return _ARGUMENT + leaf


def of_variable(name: str, leaf: str = "") -> str:
    return f"{_VARIABLE}{name} (argument {leaf})" if leaf else _VARIABLE + name


def of_state(path: str) -> str:
    """Return the label for what the tasks before this one leave in a state that they share with it."""
    return _STATE + path


def is_input(label: str) -> bool:
    return label.startswith(_INPUT)


def is_state(label: str) -> bool:
    return label.startswith(_STATE)


def argument_in(label: str) -> str:
    """Return the leaf, if this is the label of an argument."""
    return label[len(_ARGUMENT) :] if label.startswith(_ARGUMENT) else ""


def variable_in(label: str) -> str:
    """Return the name, if this is the label of a variable."""
    return label[len(_VARIABLE) :].partition(" (")[0] if label.startswith(_VARIABLE) else ""


def input_in(label: str) -> tuple[str, str]:
    """Return the argument and the path of an input's label."""
    leaf, _, path = label[len(_INPUT) :].partition(" (")
    return leaf.partition(".")[0], path[:-1]


def input_states(manifest: dict[str, str]) -> dict[str, str]:
    """Return the state of each input in a manifest, by its path."""
    return {label.partition(" (")[2][:-1]: state for label, state in manifest.items() if label.startswith(_INPUT)}


def output_paths(manifest: dict[str, str]) -> list[str]:
    """Return the outputs that a task declared when it had this manifest."""
    return [label.partition(" (")[2][:-1] for label in manifest if label.startswith(_OUTPUT)]
