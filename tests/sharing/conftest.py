import itertools

import pytest
from sharing.parts import Machine, Plain, Server


@pytest.fixture
def machine(tmp_path):
    """Makes machines, each with an empty local cache."""
    made, numbers = [], itertools.count()

    def make(remote, **settings):
        made.append(one := Machine(tmp_path / f"machine{next(numbers)}", remote, **settings))
        return one

    yield make
    for one in made:
        one.remote.close()


@pytest.fixture
def serve(project):
    started = []

    def start(*words, **variables):
        started.append(Server(project, *words, **variables))
        return started[-1]

    yield start
    for server in started:
        if server.process.returncode is None:
            server.stop()


@pytest.fixture
def plain():
    yield (server := Plain())
    server.stop()
