import pytest
from cluster.parts import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """One worker with one thread and no GPU, and one with two of each."""
    made = Cluster(tmp_path_factory.mktemp("dask"))
    try:
        yield made.add("small", CUDA_VISIBLE_DEVICES="").add("large", threads=2, CUDA_VISIBLE_DEVICES="4,5")
    finally:
        made.close()


@pytest.fixture
def own_cluster(tmp_path):
    """Starts a scheduler without workers, for a test that harms it."""
    made = []

    def start(*options, **variables):
        made.append(Cluster(tmp_path / "dask", *options, **variables))
        return made[-1]

    yield start
    for one in made:
        one.close()


@pytest.fixture
def remote(project, cluster):
    """A project whose tasks run on the cluster."""
    project.env["ENSUE_CLUSTER"] = cluster.address
    return project
