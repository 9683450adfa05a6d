"""History and a cache, as format version 1 wrote them, must keep opening. A new version gets a new sample."""

import shutil
from pathlib import Path

from ensue import values
from ensue.project.history import History
from ensue.records import Outcome
from ensue.store.local import Store

SAMPLE = Path(__file__).parent / "formats/1"


def test_version_1(tmp_path, monkeypatch):
    shutil.copytree(SAMPLE / "state", tmp_path / ".ensue")
    shutil.copytree(SAMPLE / "cache", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    history, store = History(), Store(str(tmp_path / "cache"), 1 << 20)

    compacted, appended = history.record("numbers"), history.record("total")
    assert compacted.outcome is Outcome.EXECUTED and history.owners["numbers"] == "numbers"
    assert values.unpack(appended.entry.value.data) == {"total": 500500}
    assert list(history.unfinished("broken").outputs) == ["half"] and history.record("broken").due
    assert history.find_set(compacted.entry.sets[0]) == store.observations(compacted.entry.sets[0]) == {"vTZ": "-"}

    (entry,) = store.entries(compacted.key)
    assert entry.origin == compacted.entry.origin
    assert store.read(entry.outputs["numbers"]).split()[-1] == b"1000"
    assert entry.inline[entry.log] == b"counting\n"
