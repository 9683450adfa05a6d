"""Starts the daemon for someone at a terminal who has just waited for the build file's import."""

from __future__ import annotations

import os
import sys

from ensue import settings
from ensue.daemon import client
from ensue.errors import EnsueError
from ensue.execute.spare import Spare
from ensue.frontends.preloaded import NothingPreloaded
from ensue.text import duration

_SLOW = 0.5  # Seconds.
_SIGNS_OF_CI = """CI CONTINUOUS_INTEGRATION GITHUB_ACTIONS GITLAB_CI CIRCLECI TRAVIS BUILDKITE TF_BUILD JENKINS_URL
    TEAMCITY_VERSION CODEBUILD_BUILD_ID bamboo_buildKey""".split()


class Autostart(NothingPreloaded):
    """What a call has without a daemon: at most a spare worker. It hears how long the imports took."""

    def __init__(self, root: str, spare: Spare | None) -> None:
        self._root, self._here, self._spare = root, os.getcwd(), spare
        self._seconds = 0.0

    def spare(self) -> Spare | None:
        return self._spare

    def untraced_because(self) -> str | None:
        return self._spare.untraced_because() if self._spare else None

    def note_import(self, seconds: float) -> None:
        self._seconds = max(self._seconds, seconds)

    def start_if_worthwhile(self) -> None:
        if self._seconds <= _SLOW or not _is_interactive() or not self._is_wanted():
            return
        import subprocess

        # The daemon serves only callers whose interpreter was started as its own was.
        how_started = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
        command = [sys.executable, *how_started, "daemon", "start"]
        if subprocess.run(command, cwd=self._here, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0:
            print(
                f"ensue: importing the build file took {duration(self._seconds)}, so a daemon now keeps its libraries "
                "loaded. It ends when idle; the setting `daemon = false` turns this off",
                file=sys.stderr,
            )

    def _is_wanted(self) -> bool:
        try:
            running = client.connect(self._root)
            if running:
                running.close()
            return not running and settings.load(self._root).daemon
        except (EnsueError, OSError):  # A task or the user has just changed the settings, or removed the project.
            return False


def _is_interactive() -> bool:
    is_ci = any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in _SIGNS_OF_CI)
    return sys.platform == "linux" and sys.stderr.isatty() and not is_ci and not client.in_task()
