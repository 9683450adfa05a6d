"""Which of a script's calls and assignments into a library change a setting of that library."""

from __future__ import annotations

import dis
import re
from types import FunctionType

from ensue.graph.script_names import InLibrary

_SETTER = re.compile(
    r"set(_\w+|[A-Z]\w+|locale|recursionlimit|firstweekday|bufsize|defaulttimeout)?|use(_\w+)?|(en|dis)able\w*"
    r"|(un)?register\w*|configure|reset_\w+|(manual_)?seed(_\w+)?|field_size_limit|simplefilter|filterwarnings"
    r"|add_(type|safe_globals|\w*constructor|\w*representer|\w*resolver)"
)
_UPDATE_OF_OPTIONS = re.compile(r"(?i).*(config|options|settings|params|defaults)\.update")
_CONTEXT = re.compile(
    r"(?i)(no|enable)_grad|\w+_mode|autocast|\w*context|\w*config|\w*options?|work(dps|prec)|set(_\w+)?|default_\w+"
    r"|(en|dis)able_\w+|parallel_backend|threadpool_limits"
)
_STARTS_WORK = re.compile(r"(init|start|log|connect|run|launch|serve|download)\w*")
_LONGEST_SETTER, _LONGEST_STORE = 60, 3  # In instructions. The second is enough for `limit = int(value)`.

# These concern the script's own process or screen, and no result.
_OF_THE_PROCESS = re.compile(
    r"(ensue|os|sys(?!\.set(recursionlimit|_int_max_str_digits))|signal|atexit|gc|faulthandler|threading|asyncio|pdb"
    r"|logging|loguru|IPython|ipykernel|streamlit|pytest|matplotlib\.(use|pyplot))\b"
)
# `library_options` and `generators` read these from the library itself, which is exact.
_READ_DIRECTLY = re.compile(
    r"(decimal|random|numpy\.random|seaborn|matplotlib\.(rc\w*|style)|pandas\.((re)?set_option|option\w*)"
    r"|numpy\.(seterr|errstate)|sklearn\.(set_config|config_context)|torch\.(set_default_dtype|(random\.|cuda\.)?manual_seed\w*|set_rng_state))\b"
)


def can_be_a_setting(place: InLibrary) -> bool:
    return bool(place.path) and not _OF_THE_PROCESS.match(str(place)) and not _READ_DIRECTLY.match(str(place))


def is_setter(function: InLibrary, may_go_by_code: bool) -> bool:
    """A setter can be called again without harm. It is known by its name, or as it stores its argument in a global."""
    if not can_be_a_setting(function):
        return False
    name = function.path.rpartition(".")[2]
    if _SETTER.fullmatch(name) or _UPDATE_OF_OPTIONS.fullmatch(str(function)):
        return True
    return may_go_by_code and not _STARTS_WORK.fullmatch(name) and _sets_a_global(function)


def takes_one_value(setter: InLibrary) -> bool:
    """Tell whether a call undoes the one before it, as `set_precision` does and `register` does not."""
    return setter.path.rpartition(".")[2].startswith(("set", "use", "update", "field_size_limit", "seed"))


def is_context(function: InLibrary) -> bool:
    """Tell whether `with function(…):` changes a setting for its block."""
    return can_be_a_setting(function) and _CONTEXT.fullmatch(function.path.rpartition(".")[2]) is not None


def _sets_a_global(place: InLibrary) -> bool:
    try:
        function = place.get()
    except Exception:
        return False
    if type(function) is not FunctionType:
        return False
    instructions, code = list(dis.get_instructions(function)), function.__code__
    if len(instructions) > _LONGEST_SETTER:
        return False
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for end, store in enumerate(instructions):
        before = instructions[max(0, end - _LONGEST_STORE) : end]
        is_into_global = store.opname == "STORE_GLOBAL" or (
            store.opname in ("STORE_ATTR", "STORE_SUBSCR") and any(one.opname == "LOAD_GLOBAL" for one in before[-2:])
        )
        if is_into_global and any(one.opname.startswith("LOAD_FAST") and one.argval in parameters for one in before):
            return True
    return False
