"""What the stages of one task's update are given."""

from typing import NamedTuple

from ensue.engine.cache import Cache
from ensue.engine.events import Listener, Request
from ensue.engine.exposure import Exposure
from ensue.engine.secrets import Secrets
from ensue.frontends.hosts import Hosts
from ensue.project.context import Project
from ensue.project.workspace import Workspace


class Context(NamedTuple):
    project: Project
    workspace: Workspace
    cache: Cache
    hosts: Hosts
    secrets: Secrets
    exposure: Exposure
    request: Request
    listener: Listener
    environment: dict[str, str]  # The variables of a task that has no options.
