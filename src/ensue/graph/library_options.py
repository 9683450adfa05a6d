"""The global options of common libraries that change results. Those that a script has set hold in its tasks too."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Options = dict[str, Any]

_DECIMAL = ("prec", "rounding", "Emin", "Emax")
_NUMPY = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_JAX = {
    "jax_enable_x64": False,
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
}
_SKLEARN = {"assume_finite": False, "transform_output": "default", "enable_metadata_routing": False}
_OF_THE_SCREEN = ("backend", "backend_fallback", "interactive")


class _Library(NamedTuple):
    """Each function takes the library's module first."""

    changed: Callable[[Any], Options]  # The options that are not as a fresh import leaves them.
    set: Callable[[Any, str, Any], object]


def _differing(now: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
    return {name: now[name] for name, default in defaults.items() if name in now and now[name] != default}


def _of_decimal(decimal: Any) -> Options:
    now = {name: getattr(decimal.getcontext(), name) for name in _DECIMAL}
    return _differing(now, {name: getattr(decimal.DefaultContext, name) for name in _DECIMAL})


def _of_pandas(pandas: Any) -> Options:
    config = pandas._config.config
    names = [name for name in config._registered_options if not name.startswith(("display.", "styler.", "plotting."))]
    now = {}
    for name in names:  # `get_option` would warn of each one that is deprecated.
        group, key = config._get_root(name)
        now[name] = group[key]
    return _differing(now, {name: config._registered_options[name].defval for name in names})


def _of_matplotlib(matplotlib: Any) -> Options:
    names = [name for name in matplotlib.rcParamsOrig if name not in _OF_THE_SCREEN]
    return _differing(matplotlib.rcParams, {name: matplotlib.rcParamsOrig[name] for name in names})


_LIBRARIES = {
    "decimal": _Library(_of_decimal, lambda decimal, name, value: setattr(decimal.getcontext(), name, value)),
    "numpy": _Library(
        lambda numpy: _differing(numpy.geterr(), _NUMPY), lambda numpy, name, value: numpy.seterr(**{name: value})
    ),
    "pandas": _Library(_of_pandas, lambda pandas, name, value: pandas.set_option(name, value)),
    "sklearn": _Library(
        lambda sklearn: _differing(sklearn.get_config(), _SKLEARN),
        lambda sklearn, name, value: sklearn.set_config(**{name: value}),
    ),
    "matplotlib": _Library(_of_matplotlib, lambda matplotlib, name, value: matplotlib.rcParams.update({name: value})),
    "jax": _Library(
        lambda jax: _differing(jax.config.values, _JAX), lambda jax, name, value: jax.config.update(name, value)
    ),
    "torch": _Library(
        lambda torch: _differing({"dtype": torch.get_default_dtype()}, {"dtype": torch.float32}),
        lambda torch, _, value: torch.set_default_dtype(value),
    ),
}


def changed() -> dict[str, Options]:
    """Return what this process has set, by library."""
    found = {}
    for name, library in _LIBRARIES.items():
        try:
            options = library.changed(sys.modules[name]) if name in sys.modules else {}
        except AttributeError:  # It is a module of the user's with the same name, or is still being imported.
            continue
        if options:
            found[name] = options
    return found


def apply(wanted: Mapping[str, Options], overrides_project: bool) -> Options:
    """Set the options, and return by their full names those that the project's own code had not set to the same."""
    applied = {}
    for name, options in wanted.items():
        library, module = _LIBRARIES[name], importlib.import_module(name)
        own = library.changed(module)
        for option, value in options.items():
            if option not in own or (overrides_project and own[option] != value):
                library.set(module, option, value)
                applied[f"{name} option {option}"] = value
    return applied
