"""The library's own communicator and sharded training, on a UCC group."""

import pytest

from tests.comm import test_collectives, test_faults
from tests.ranks.product import check
from tests.ranks.test_parity import pipelined_scenarios, scenarios


@pytest.mark.parametrize("scenario", [*list(scenarios())[3::29], *list(pipelined_scenarios())[1::7]])
def test_sharded_training_equals_plain_pytorch(ucc_ranks, scenario):
    check(ucc_ranks, scenario)


@pytest.mark.parametrize(
    "test",
    [
        test_collectives.test_a_late_payload_keeps_its_place_and_holds_up_no_other_channel,
        test_collectives.test_an_error_on_one_rank_reaches_all_and_leaves_the_channel_usable,
        test_collectives.test_the_gradient_hook_averages_and_its_errors_reach_backward,
        test_faults.test_a_rank_that_cannot_receive_disconnects_so_its_peer_does_not_wait,
    ],
)
def test_channels_behave_as_on_gloo(ucc_ranks, test):
    test(ucc_ranks)


def test_channels_carry_any_sizes_dtypes_and_strides(ucc_ranks):
    ucc_ranks.run(3, test_collectives.random_exchanges)
    ucc_ranks.run(3, test_collectives.sums_and_broadcasts)
