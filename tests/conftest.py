import os

import pytest

from tests.support.workers import Workers

# These go first. They compile each kernel once, where several ranks would each compile it at the same time.
ONE_PROCESS = {"data", "kernels", "models", "optim", "storage", "tables"}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in ONE_PROCESS)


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
