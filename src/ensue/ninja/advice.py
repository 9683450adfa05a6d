"""What a build tells its user to change, in the build file or in the flags."""

from __future__ import annotations

import re
import shlex

from ensue import paths
from ensue.ninja.folder import Folders
from ensue.ninja.manifest import Edge


def _order_only(edge: Edge) -> str:
    return "|| " + edge.name.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def on_clash(path: str, first: Edge, second: Edge) -> str:
    return (
        f"'{first.name}' ({first.file}:{first.line}) and '{second.name}' ({second.file}:{second.line}) both write "
        f"{path}, which neither declares. Its writers will take turns from now on; to say so in the build file, add "
        f"`{_order_only(first)}` to the second's build line, or give each a file of its own"
    )


def on_missing_dependency(user: Edge, producer: Edge) -> str:
    return (
        f"'{user.name}' ({user.file}:{user.line}) reads a file that '{producer.name}' "
        f"({producer.file}:{producer.line}) makes, without depending on it. It will be built after that from "
        f"now on; to say so in the build file, add `{_order_only(producer)}` to its build line"
    )


def on_other_checkouts(made_elsewhere: list[Edge], executed: list[Edge]) -> list[str]:
    """Name the flags that keep a checkout's path out of results. The cache has some only with another one's path."""
    folders, found = Folders(), []
    compiles = [edge for edge in made_elsewhere if edge.depfile and "-ffile-prefix-map=" not in edge.command]
    if compiles:
        # Where two maps fit a path, the compiler takes the last.
        maps = [f"-ffile-prefix-map={folders.source}=."] if folders.source else []
        if not folders.source or not paths.under(folders.root, folders.source):
            maps.append(f"-ffile-prefix-map={folders.root}=.")
        found.append(_advice(compiles, "debug information or __FILE__", f"compile with {shlex.join(maps)}"))
    links = [edge for edge in executed if re.search(rf"-rpath[,=]\S*{re.escape(folders.root)}", edge.command)]
    if links:
        found.append(_advice(links, "a run path", "configure with -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"))
    return found


def _advice(edges: list[Edge], cause: str, way_out: str) -> str:
    which = f"'{edges[0].name}'" if len(edges) == 1 else f"'{edges[0].name}' and {len(edges) - 1} more"
    return (
        f"{which} could not be restored from another checkout, because {cause} names its folder. "
        f"To share such results, {way_out} here, and likewise there"
    )
