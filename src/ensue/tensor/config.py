"""JAX's settings: those that travel from the build file to its tasks, and those that Ensue fixes."""

from __future__ import annotations

import os
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

# The settings that change what JAX traces, or where it runs.
_CARRIED = (
    "jax_enable_x64",
    "jax_explicit_x64_dtypes",
    "jax_high_dynamic_range_gumbel",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_random_seed_offset",
    "jax_legacy_prng_key",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
    "jax_softmax_custom_jvp",
    "jax_num_cpu_devices",
    "jax_platforms",
)


def current() -> dict[str, Any]:
    """Return the settings to carry, as plain values."""
    values = jax.config.values
    return {name: getattr(values[name], "value", values[name]) for name in _CARRIED if name in values}


def apply(settings: dict[str, Any], wide: bool) -> None:
    """Set up JAX at the start of a task."""
    # XLA reads its variables in C++. This hands on the caller's even where the option env names others.
    if flags := os.environ.get("XLA_FLAGS"):
        os.environ["XLA_FLAGS"] = flags
    os.putenv("XLA_PYTHON_CLIENT_PREALLOCATE", os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false"))
    fixed = {
        # The mode is set for the process, and not in a scope, because callbacks run in other threads.
        "jax_enable_x64": wide or settings["jax_enable_x64"],
        # Constants that JAX hoists out would be missing from the traced program.
        "jax_use_simplified_jaxpr_constants": False,
        # With calls made in this thread, a callback that uses JAX cannot deadlock.
        "jax_cpu_enable_async_dispatch": False,
        # An executable that came from JAX's own cache is serialised without its code, and would spoil ours.
        "jax_enable_compilation_cache": False,
    }
    for name, value in {**settings, **fixed}.items():
        if name in jax.config.values and jax.config.values[name] != value:
            jax.config.update(name, value)  # type: ignore[no-untyped-call]
    # The build file may have used JAX. A helper that it traced must be traced again, for the files that it reads.
    compilation_cache.reset_cache()
    jax.clear_caches()  # type: ignore[no-untyped-call]
