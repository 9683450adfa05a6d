"""The library functions that are known only to work out a result or to make an object.

Compiled code cannot be inspected, and a large library's Python code reaches too far to prove anything. So this is a
list, and whatever it lacks is taken to change its library's state. A gap costs a rerun; a wrong entry gives a stale
result. The few setters within the modules that are listed whole are named in `calls`, which takes them out again.
"""

import re

from ensue.fingerprint.code.bytecode import Chain

_WHOLE_PACKAGES = frozenset(
    """abc argparse array ast base64 binascii bisect builtins bz2 calendar cmath codecs collections colorsys concurrent
    configparser contextlib contextvars copy csv dataclasses datetime decimal difflib enum filecmp fnmatch fractions
    functools genericpath getpass glob graphlib gzip hashlib heapq hmac html inspect io ipaddress itertools json keyword
    lzma math numbers operator pathlib pickle platform posixpath pprint queue random re reprlib secrets shlex shutil
    statistics string struct subprocess sysconfig tarfile tempfile textwrap time tomllib types typing unicodedata uuid
    weakref zipfile zlib zoneinfo

    attr attrs cachetools dateutil einops ml_dtypes more_itertools msgspec natsort optax orjson packaging pydantic
    pydantic_settings pytz safetensors shapely tenacity toml tomli tomlkit toolz typing_extensions""".split()
)
_CLASS = r"[A-Z]\w*"
_WITH_ITS_METHODS = r"[A-Z]\w*(\.\w+)?"
_ANY = r"[\w.]+"
# By package, what may follow its name.
_PARTS = {
    "importlib": rf"import_module|(metadata|resources|machinery)\.{_ANY}|"
    r"util\.(find_spec|spec_from_\w+|module_from_spec)",
    "locale": r"get\w+",
    "logging": rf"({_ANY}\.)?(get\w+|isEnabledFor|{_CLASS})",
    "mimetypes": r"guess_\w+",
    "multiprocessing": rf"({_ANY}\.)?(cpu_count|get_\w+|current_process|parent_process|{_CLASS})",
    "os": rf"path\.{_ANY}|({_ANY}\.)?(get\w*|list\w+|scandir|walk|l?stat|access|readlink|fspath|fs(en|de)code|"
    r"(process_)?cpu_count|uname|sched_get\w+|sysconf|isatty|urandom|popen|system|copy|items|keys|values|"
    r"makedirs|mkdir|remove|unlink|rmdir|rename|replace|chmod|symlink)",
    "resource": r"get\w+",
    "socket": r"gethostname|getfqdn",
    "sqlite3": rf"connect|{_CLASS}",
    "sys": rf"({_ANY}\.)?(get\w+|exit|intern|exc_info|write\w*|flush|isatty|fileno|index|count|copy|(start|end)swith|"
    r"split|lower)",
    "threading": rf"get\w+|(current|main)_thread|active_count|local|allocate_lock|{_CLASS}",
    "urllib": rf"parse\.{_ANY}|request\.(urlopen|urlretrieve|Request|pathname2url|url2pathname)",
    "warnings": r"catch_warnings|deprecated",
    "xml": rf"(etree\.ElementTree|dom\.minidom|sax\.saxutils)\.{_ANY}",
    # Packages that are not Python's own.
    "ai_edge_litert": r"interpreter\.Interpreter",
    "beartype": r"beartype|BeartypeConf",
    "Bio": rf"(Seq|SeqIO|SeqRecord|SeqUtils|Align|AlignIO|Phylo)\.{_ANY}",
    "catboost": _CLASS,
    "click": rf"command|group|argument|\w*option|pass_\w+|echo|style|{_CLASS}",
    "cloudpickle": r"(dump|load)s?",
    "dotenv": r"dotenv_values|find_dotenv|get_key",
    "duckdb": r"connect|read_\w+|from_\w+",
    "equinox": rf"\w+|nn\.{_ANY}",
    "flax": rf"(linen|nnx|struct|training|traverse_util|serialization)\.{_ANY}",
    "geopandas": rf"\w+|{_WITH_ITS_METHODS}",
    "h5py": r"File|is_hdf5|\w+_dtype",
    "jax": rf"(numpy|nn|lax|random|scipy|image|tree|tree_util|sharding|flatten_util)\.{_ANY}|jit|[vp]map|grad|"
    r"value_and_grad|jac\w+|hessian|[jv]\w?[vj]p|custom_\w+|checkpoint|remat|eval_shape|make_\w+|(local_)?device\w*|"
    r"default_backend|block_until_ready|shard_map|ShapeDtypeStruct",
    "jaxtyping": r"jaxtyped",
    "jinja2": rf"select_autoescape|pass_\w+|{_CLASS}",
    "joblib": r"load|dump|hash|delayed|cpu_count|Memory|Parallel",
    "lightgbm": rf"train|cv|early_stopping|log_evaluation|{_CLASS}",
    "loguru": r"logger\.(bind|opt|catch)",
    "matplotlib": rf"(colors|ticker|patches|lines|dates|transforms|figure)\.{_WITH_ITS_METHODS}|colors\.to_\w+|"
    rf"((pyplot\.)?cm|colormaps)\.\w+|(pyplot|image)\.(get_cmap|imread|cycler)|get_\w+",
    "networkx": r"\w+(\.\w+)?",
    "numba": r"n?jit|(gu)?vectorize|stencil|cfunc|typeof|u?int\d+|float\d+|void|(typed|types|experimental)\.\w+",
    "numpy": rf"\w+(\.(reduce|accumulate|outer))?|(linalg|fft|ma|char|strings|rec|polynomial|dtypes|testing)\.{_ANY}|"
    rf"random\.(default_rng|{_CLASS})|lib\.(format|stride_tricks|recfunctions)\.\w+",
    "omegaconf": r"OmegaConf\.(create|load|merge|structured|select|(from|to|is)_\w+)",
    "openpyxl": rf"load_workbook|Workbook|(styles|utils)\.{_ANY}",
    "pandas": rf"\w+|{_WITH_ITS_METHODS}|(api\.types|arrays|offsets|tseries|testing)\.{_ANY}",
    "PIL": r"Image\.(open|new|from\w+|merge|blend)|(ImageColor|ImageDraw|ImageFilter|ImageFont|ImageOps)\.\w+",
    "polars": rf"\w+|(selectors|testing|DataFrame|LazyFrame|Series)\.{_ANY}",
    "psutil": r"cpu_count|\w+_memory|disk_usage|Process",
    "pyarrow": rf"(parquet|csv|json|feather|ipc|dataset|types)\.{_ANY}|compute\.\w+|{_WITH_ITS_METHODS}|schema|field|"
    r"table|scalar|\w*array|record_batch|concat_\w+|u?int\d+|float\d+|(large_)?(string|utf8|binary|list_?)|bool_|null|"
    r"(date|time|decimal)\d+|timestamp|duration|struct|map_|dictionary|memory_map|cpu_count",
    "requests": r"get|head|post|put|request|Session",
    "rich": rf"({_ANY}\.)?({_CLASS}|print|track)",
    "ruamel": r"yaml\.YAML",
    "scipy": r"(cluster|constants|fft|integrate|interpolate|io|linalg|ndimage|optimize|signal|sparse|spatial|special|"
    rf"stats)\.{_ANY}",
    "seaborn": r"load_dataset|\w+_palette",
    "sklearn": rf"clone|get_config|(?!utils\.|experimental\.)\w+\.{_ANY}|utils\.(shuffle|resample|check_\w+|Bunch)",
    "statsmodels": rf"(formula\.|tsa\.)?api\.{_ANY}",
    "structlog": r"get_?[lL]ogger",
    "sympy": rf"(?!var$)\w+|{_WITH_ITS_METHODS}",
    "torch": r"(as_)?tensor|from_numpy|(zeros|ones|empty|full)(_like)?|arange|(lin|log)space|eye|cat|stack|load|device|"
    r"[fi]info|Size|Tensor|Generator|no_grad|inference_mode|compile|jit\.script|(\w+\.)*(get|is)_\w+|cuda\.device_count|"
    rf"(nn|optim|utils\.data|distributions)\.{_CLASS}|(nn\.functional|linalg|fft|special)\.\w+",
    "torchvision": rf"(transforms|datasets)\.{_ANY}",
    "tqdm": r"(\w+\.)?(tqdm|trange)",
    "typeguard": r"typechecked|check_type",
    "typer": r"Typer|Option|Argument|echo",
    "xarray": rf"\w+|{_WITH_ITS_METHODS}",
    "xgboost": rf"train|cv|{_CLASS}",
    "yaml": r"(\w+_)?(load|dump)(_all)?",
    "zarr": r"open\w*|load|array|zeros|ones|empty|group",
}
# A listed module may gain functions. One that is private, or named like these, needs more than its module's good name.
_DOUBTFUL = re.compile(
    r"_[a-z]\w*|(?!get|default_backend)(init_\w+|\w*(config|backend|global|defaults|_set_|_hook)\w*)"
)
_ALIASES = {"posix": "os", "thread": "threading", "frozen_importlib_external": "importlib"}


def package_of(name: str) -> str:
    """A module that is written in C, like `_csv`, belongs to the one that offers its functions."""
    return _ALIASES.get(name.lstrip("_"), name.lstrip("_"))


def is_known_package(module: str) -> bool:
    package = package_of(module.partition(".")[0])
    return package in _WHOLE_PACKAGES or package in _PARTS or package == "jaxlib"


def is_listed(path: Chain) -> bool:
    package = package_of(path[0])
    if package != "builtins" and _DOUBTFUL.fullmatch(path[-1]):
        return False
    if package in _PARTS:
        return re.fullmatch(_PARTS[package], ".".join(path[1:])) is not None
    return package in _WHOLE_PACKAGES
