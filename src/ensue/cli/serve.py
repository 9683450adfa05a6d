"""`ensue serve`: a shared cache over HTTP."""

from __future__ import annotations

import argparse
import math
import os
import secrets

from ensue import paths, settings
from ensue.cli.cache import size
from ensue.errors import Mistake, missing_extra


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ensue serve",
        description="Serve a shared cache to Ensue, to Gradle under /gradle/, and to Bazel and ccache under /bazel/.",
        epilog="ENSUE_TOKEN is the token; one is made up if it is unset. ENSUE_READ_TOKEN is a second, read-only one.",
    )
    parser.add_argument("--dir", required=True, help="where to keep the files")
    parser.add_argument("--port", type=int, default=7433, help="default %(default)s; 0 takes any that is free")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on; any but loopback needs TLS")
    parser.add_argument("--cert", metavar="FILE", help="the TLS certificate chain, in PEM")
    parser.add_argument("--key", metavar="FILE", help="its private key, unless that is in the same file")
    parser.add_argument("--allow-host", metavar="NAME", action="append", default=[], help="a name that clients use")
    parser.add_argument("--max-size", metavar="SIZE", type=size, default="20G", help="of all files; default 20G")
    parser.add_argument("--max-entry", metavar="SIZE", type=size, default="4G", help="of one file; default 4G")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=60,
        help="close a connection that stalls so long; default 60",
    )
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    if not 0 <= options.port <= 65535:
        raise Mistake(f"--port is {options.port}, but must be from 0 to 65535")
    if not options.dir or not options.max_size or not options.max_entry:
        raise Mistake("--dir must name a folder, and --max-size and --max-entry must be above 0")
    if not 0 < options.timeout < math.inf:
        raise Mistake(f"--timeout is {options.timeout:g}, but must be a number of seconds above 0")
    chosen = settings.load(paths.find_root(os.getcwd()))
    if chosen.token and chosen.token == chosen.read_token:
        raise Mistake("ENSUE_READ_TOKEN is the same as ENSUE_TOKEN, so it could write; give it another value")
    try:
        from ensue.serve.server import Options, serve
    except ModuleNotFoundError:
        raise missing_extra("remote", "ensue serve") from None
    token = chosen.token or secrets.token_hex(24)
    options.dir = os.path.abspath(os.path.expanduser(options.dir))

    def announce(url: str) -> None:
        lines = [f"Serving {options.dir}", f"ENSUE_REMOTE={url}"]
        if not chosen.token:
            lines.append(f"ENSUE_TOKEN={token}")
        print("\n".join(lines), flush=True)

    serve(Options(**vars(options)), token, chosen.read_token, announce)
    return 0
