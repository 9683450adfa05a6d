import pytest
from scratch import eventually


class Gate:
    """Holds a task at a known point. Its files lie outside the project, and the setting `ignore` hides them."""

    def __init__(self, project):
        self._project, self.folder = project, project.root.parent / "gate"
        self.folder.mkdir()
        project.write("ensue.toml", f'ignore = ["{self.folder}"]\n')
        self.wait = f"echo $$ >> {self.folder}/here; until [ -e {self.folder}/open ]; do sleep 0.01; done"
        self.started = []

    def hold(self, *words, command="run"):
        """Start a run, and return it once a task of it has reached the gate."""
        for name in ("here", "open"):
            (self.folder / name).unlink(missing_ok=True)
        self.started.append(process := self._project.spawn(command, *words))
        eventually(lambda: (self.folder / "here").exists() or process.poll() is not None)
        assert process.poll() is None, process.communicate()
        return process

    def open(self):
        (self.folder / "open").touch()

    def finish(self, process):
        self.open()
        said = "".join(process.communicate(timeout=60))
        assert process.returncode == 0, said
        return said


@pytest.fixture
def gate(project):
    yield (gate := Gate(project))
    gate.open()
    for process in gate.started:
        process.kill()
        process.communicate()
