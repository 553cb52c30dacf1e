import pytest

from tests.support.workers import Workers


@pytest.fixture(scope="session")
def ranks():
    """`ranks.run(world_size, function, *args)` gives each rank's `function(group, *args)`."""
    workers = Workers()
    yield workers
    workers.stop()
