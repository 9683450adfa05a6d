"""Where a host's interpreter begins. It loads some sixty of Ensue's modules under the tracer, and every edit waits."""

import gc
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

from ensue.paths import PACKAGE


class _OwnModules:
    """Finds Ensue's modules without a search, which would stop for the tracer five times to say nothing that counts."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("ensue."):
            return None
        place = PACKAGE + name.removeprefix("ensue").replace(".", "/")
        is_package = os.path.isdir(place)
        file = f"{place}/__init__.py" if is_package else f"{place}.py"
        spec = ModuleSpec(name, SourceFileLoader(name, file), origin=file)
        spec.has_location = True
        spec.submodule_search_locations = [place] if is_package else None
        return spec


def main() -> None:
    gc.disable()  # Importing, and then a build file, make many objects and few cycles.
    sys.meta_path.insert(0, _OwnModules)
    from ensue.execute import forkserver

    sys.meta_path.remove(_OwnModules)
    forkserver.main()
