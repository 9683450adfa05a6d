"""Compiles and runs a traced program. Executables are kept in the local cache, and never shared."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import pickle
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.export import Exported

from ensue import extension
from ensue.errors import EnsueError
from ensue.tensor import sharding, trees

_MAPPED_FROM = 1 << 20


def execute(data: bytes, arrays: list[Any], settings: dict[str, Any]) -> list[Any]:
    exported = jax.export.deserialize(bytearray(data))
    devices = jax.devices()[: exported.nr_devices]
    if len(devices) < exported.nr_devices:
        raise EnsueError(
            f"the program was sharded over {exported.nr_devices} devices, but there are now {len(devices)}; "
            "reserve them with the option gpus"
        )
    facts = extension.digest_of_bytes(data), _machine(devices), sorted(settings.items())
    key = extension.digest_of_data(("executable/1", *facts))
    with jax.enable_x64(trees.is_wide(_shapes((*exported.in_avals, *exported.out_avals)))):
        compiled = _fetched(key, devices)
        if compiled is not None and _has_custom_calls(exported):
            _lowered(exported, devices)  # which loads LAPACK's routines; without them the executable crashes
        if compiled is None:
            compiled = _compiled(exported, devices)
            _keep(key, compiled)
        return list(compiled(*map(jax.device_put, _unshared(arrays), compiled.input_shardings[0])))


def _unshared(arrays: list[Any]) -> list[Any]:
    """Copy the arrays that a value holds more than once, and random keys, since each may be donated."""
    seen: set[int] = set()
    found = []
    for array in arrays:
        found.append(array.copy() if id(array) in seen or trees.is_key(array) else array)
        seen.add(id(array))
    return found


def _shapes(avals: Any) -> list[trees.Shape]:
    return [trees.Shape(one.shape, one.dtype) for one in avals]


def _machine(devices: list[Any]) -> list[object]:
    import jaxlib.version

    kinds = [(one.device_kind, one.client.platform_version) for one in devices]
    versions = jax.__version__, jaxlib.version.__version__
    return [versions, os.environ.get("XLA_FLAGS"), kinds, *extension.machine()]


def donated(exported: Exported, platform: str) -> tuple[int, ...]:
    """Return the inputs whose memory a result can take over. A task's arrays are its own, so nothing else reads them.

    A large array on the CPU is left out: it is a map of a file, which XLA would have to copy before writing to it.
    """
    free = collections.Counter(_shapes(exported.out_avals))
    chosen = []
    for number, (aval, shape) in enumerate(zip(exported.in_avals, _shapes(exported.in_avals), strict=True)):
        if free[shape] and not (platform == "cpu" and aval.size * aval.dtype.itemsize >= _MAPPED_FROM):
            free[shape] -= 1
            chosen.append(number)
    return tuple(chosen)


def _has_custom_calls(exported: Exported) -> bool:
    return b"custom_call" in exported.mlir_module_serialized


def _compiled(exported: Exported, devices: list[Any]) -> Any:
    return _lowered(exported, devices).compile()


def _lowered(exported: Exported, devices: list[Any]) -> Any:
    if not _has_custom_calls(exported):
        # For any program marked "cpu" JAX imports SciPy's LAPACK, which takes longer than compiling a small one.
        anywhere = (jax.export.DisabledSafetyCheck.platform(),)
        exported = dataclasses.replace(exported, platforms=("any",), disabled_safety_checks=anywhere)
    options: dict[str, Any] = {"donate_argnums": donated(exported, devices[0].platform)}
    if len(devices) > 1:
        options = {"out_shardings": sharding.layout(devices)}
    jitted = jax.jit(exported.call, keep_unused=True, **options)
    return jitted.lower(*trees.abstract(_shapes(exported.in_avals)))


def _fetched(key: str, devices: list[Any]) -> Any:
    data = extension.cache_get(key)
    if data is None:
        return None
    try:
        code, inputs, outputs = pickle.loads(data)
        return serialize_executable.deserialize_and_load(code, inputs, outputs, execution_devices=devices)
    except Exception:
        return None  # What cannot be loaded is a miss.


def _keep(key: str, compiled: Any) -> None:
    with contextlib.suppress(ValueError, NotImplementedError):  # It is then compiled again next time.
        extension.cache_put(key, pickle.dumps(serialize_executable.serialize(compiled)))
