import signal

import pytest
from scratch import Project

# A shell starts background jobs with this signal ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project", tmp_path / "cache")
