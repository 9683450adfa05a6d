"""Reads how long history has taken in a run, from the account that the run leaves for the report."""

import os
import time

from ensue.engine.archive import LARGEST_JOURNAL
from ensue.engine.summary import LAST_RUN
from ensue.formats import frames
from ensue.provenance.journal import JOURNAL


class Recording:
    """History adds less to a run than a machine's noise does, so it is timed inside the run."""

    def __init__(self, root):
        self._path, self._journal, self._run = f"{root}/{LAST_RUN}", f"{root}/{JOURNAL}", None

    def share_of(self, seconds):
        """Call this after each run, with its wall time. Returns what history has added to the rest of that."""
        # A large journal is folded in the background, which must not slow down the peer whose turn is next.
        while os.path.exists(self._journal) and os.path.getsize(self._journal) > LARGEST_JOURNAL:
            time.sleep(0.05)
        (last, *_) = frames.read(self._path) or [{}]
        is_new, self._run = last.get("run") != self._run, last.get("run")
        recording = last.get("recording", 0.0) if is_new else 0.0
        return recording / (seconds - recording)
