"""Builds that run inside the test's own process, so that a test can call the engine's parts directly."""

import os

import pytest

from ensue import settings
from ensue.engine.build import Build
from ensue.engine.events import Listener, Request
from ensue.frontends.hosts import Source


@pytest.fixture
def opened(project, monkeypatch):
    """Return a function that opens the project, with the variables that its command line gets."""
    for name in os.environ.keys() - project.env.keys():
        monkeypatch.delenv(name)
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(project.root)
    return lambda: Build(settings.load(str(project.root)), Request((), Source()), Listener())
