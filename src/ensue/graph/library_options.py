"""What a script has set in libraries holds in its tasks too.

The options of a few common libraries are read from the library itself, however they were set. For all others,
`script_settings` finds the script's own assignments and calls.
"""

import contextlib
import importlib
import pickle
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from ensue.errors import Mistake
from ensue.fingerprint.code.modules import MAIN
from ensue.graph.script_state import Import, ScriptState, is_build_file_the_script, pickled
from ensue.graph.setters import Kind, LibrarySetting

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
_OF_THE_SCREEN = ("backend", "backend_fallback", "interactive")
_ENTERED: list[object] = []  # A context that was collected would undo its setting.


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
    names = list(config._registered_options)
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
        lambda sklearn: _differing(sklearn.get_config(), sklearn._config._global_config),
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


class _Sent(NamedTuple):
    options: dict[str, Options]  # By library.
    modules: list[str]  # The project's modules that set something as the script imported them.
    settings: list[LibrarySetting]


def changed(script: ScriptState, named: bool, is_project_file: Callable[[str], bool]) -> bytes:
    """Return a pickle of all that this process has set; nothing if there is none. Raises Mistake."""
    from ensue.graph import script_settings  # The process that takes the settings has no need of it.

    imported = [sys.modules.get(step.module) for step in script.steps if isinstance(step, Import)]
    own = [one for one in imported if one and one.__name__ != MAIN and is_project_file(one.__file__ or "<none>")]
    modules = [module.__name__ for module in own if script_settings.are_made_by(module)]
    settings = script_settings.of_script(named and is_build_file_the_script())
    sent = _Sent(_options(), modules, [*map(_sendable, settings)])
    data = pickled(sent) if any(sent) else b""
    if data is None:
        raise Mistake(_unpicklable("a library's option"))
    return data


def _sendable(setting: LibrarySetting) -> LibrarySetting:
    if pickled(setting) is None:
        return LibrarySetting(Kind.REFUSAL, setting.place, (_unpicklable(str(setting.place)),))
    return setting


def _unpicklable(what: str) -> str:
    return f"tasks cannot get what the script gave {what}, which cannot be pickled; set it in the task"


def _options() -> dict[str, Options]:
    found = {}
    for name, library in _LIBRARIES.items():
        try:
            options = library.changed(sys.modules[name]) if name in sys.modules else {}
        except AttributeError:  # It is a module of the user's with the same name, or is still being imported.
            continue
        if options:
            found[name] = options
    return found


def apply(data: bytes, overrides_project: bool) -> Options:
    """Make the settings that `changed` found, and return by their full names those that count because of that."""
    sent: _Sent = pickle.loads(data) if data else _Sent({}, [], [])
    for name in sent.modules:
        with contextlib.suppress(Exception, SystemExit):  # If a task needs it, it fails again there.
            importlib.import_module(name)
    refusals = {one.place.package: one.args[0] for one in sent.settings if one.kind is Kind.REFUSAL}
    applied: Options = {f"the script's setting of {package}": "refused" for package in refusals}
    _refuse(refusals)
    for position, setting in enumerate(one for one in sent.settings if one.place.package not in refusals):
        try:
            _repeat(setting)
        except Exception as error:  # A notebook's cell may have failed in the same way.
            print(f"ensue: tasks do not get the script's setting {setting.place}: {error!r}", file=sys.stderr)
        else:
            applied.setdefault(f"the script's setting {setting.place}", []).append(
                (position, setting.args, setting.keywords)
            )
    options = {name: one for name, one in sent.options.items() if name not in refusals}
    return applied | _apply_options(options, overrides_project)


def _refuse(refusals: Mapping[str, str]) -> None:
    """A setting that is lost matters only to the code that uses its library. Raises Mistake if some does already."""
    for package, message in refusals.items():
        if package in sys.modules:
            raise Mistake(message)
        sys.meta_path.insert(0, _Refused(package, message))


class _Refused:
    """Fails the import of a package."""

    def __init__(self, package: str, message: str) -> None:
        self._package, self._message = package, message

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == self._package else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: object) -> None:
        raise Mistake(self._message)


def _repeat(setting: LibrarySetting) -> None:
    if setting.kind is Kind.ASSIGNMENT:
        return setting.place.set(*setting.args)
    if setting.kind is Kind.CONTENTS:
        return _refill(setting.place.get(), *setting.args)
    result = setting.place.get()(*setting.args, **setting.keywords)
    if setting.kind is Kind.CONTEXT:
        result.__enter__()
        _ENTERED.append(result)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)


def _apply_options(wanted: Mapping[str, Options], overrides_project: bool) -> Options:
    """Return those that the project's own code had not set to the same."""
    applied = {}
    for name, options in wanted.items():
        library, module = _LIBRARIES[name], importlib.import_module(name)
        own = library.changed(module)
        for option, value in options.items():
            if option not in own or (overrides_project and own[option] != value):
                library.set(module, option, value)
                applied[f"{name} option {option}"] = value
    return applied
