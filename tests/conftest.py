import os

import pytest

from tests.support.workers import Workers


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
