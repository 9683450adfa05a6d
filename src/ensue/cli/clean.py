"""`ensue clean`: removes what tasks made, or empties the trash."""

from __future__ import annotations

from ensue.cli.display import Quiet
from ensue.cli.invocation import Invocation
from ensue.engine import clean as cleaning
from ensue.engine.events import Mode
from ensue.errors import Mistake
from ensue.project import trash
from ensue.store.sizes import readable
from ensue.text import counted


def clean(invocation: Invocation) -> int:
    flags = invocation.flags
    if "orphans" in flags and invocation.targets:
        raise Mistake("--orphans takes no targets: it is for tasks that no longer exist")
    if "trash" in flags and (invocation.targets or "orphans" in flags):
        raise Mistake("--trash takes no targets and no other flag: it empties the whole trash")
    with Quiet() as display, invocation.build(invocation.request(mode=Mode.DRY, keep_going=True), display) as build:
        if "trash" not in flags:
            display.line(f"removed {counted(cleaning.clean(build.open(), 'orphans' in flags), 'file')}")
        elif build.project.locks.alone():
            display.line(f"emptied the trash of {readable(trash.empty())}")
        else:  # That run may have set files aside there, to put them back.
            raise Mistake("another run is going on in this project; empty the trash once it has ended")
    return 0
