import pytest

from tests.comm.ucc.groups import UccRanks


@pytest.fixture
def ucc_ranks(ucc, ranks):
    return UccRanks(ranks)
