import itertools
import os

import pytest

from tests.support.workers import Workers

# These go first. They compile each kernel once, where several ranks would each compile it at the same time.
ONE_PROCESS = {"data", "kernels", "models", "optim", "storage", "tables"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in ONE_PROCESS)
    for _, cases in itertools.groupby(items, lambda item: item.originalname):
        for number, item in enumerate(cases):
            if item.get_closest_marker("sweep") and (number + number // 3) % 3:  # Shifted, to vary each axis.
                item.add_marker("long")


@pytest.fixture(scope="session")
def ranks():
    """`ranks.run(world_size, function, *args)` gives each rank's `function(group, *args)`."""
    workers = Workers()
    yield workers
    workers.stop()


@pytest.fixture(scope="session")
def ucc():
    """Skip where the UCC library is not installed. With CI=true its absence is a failure."""
    from forerec.comm.ucc import status

    available, text = status()
    if not available:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(text)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support.store import MINIO, Store

    if MINIO is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("MinIO is missing: run `make s3`")
    server = Store(tmp_path_factory.mktemp("s3"))
    yield server
    server.kill()


@pytest.fixture
def store(s3_server, monkeypatch):
    """The running S3 server, to which every s3:// URL then leads, with a new bucket at `store.url`."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    if s3_server.process is None:
        s3_server.start()
    s3_server.url = s3_server.new_bucket()
    return s3_server
