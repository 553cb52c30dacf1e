import numpy as np
import pytest

from benchmarks.harness import Options, alternate, check_agreement
from benchmarks.sides import BenchmarkError
from benchmarks.workloads import Workload


@pytest.mark.parametrize("other", [[3, 4.1], [3, np.nan], [3], [[3, 4]]])
def test_sides_that_differ_are_not_timed(other):
    evidence = {"peer": {"logits": np.array([3, 4])}, "close": {"logits": np.array([3, 4.01])}}
    check_agreement(evidence, 0.01)
    with pytest.raises(BenchmarkError, match="peer and other disagree on logits"):
        check_agreement({**evidence, "other": {"logits": np.array(other)}}, 0.01)


def test_sides_that_both_did_nothing_do_not_count_as_agreeing():
    with pytest.raises(BenchmarkError, match="disagree on change"):
        check_agreement({"peer": {"change": np.zeros(2)}, "ours": {"change": np.zeros(2)}}, 0.01)


def test_sides_take_turns_on_the_same_fresh_batches_and_the_slowest_rank_counts():
    class Recorded:
        threads = 1

        def __init__(self, *seconds):
            self.seconds, self.batches = seconds, []

        def call(self, method, first, steps):
            order.append(self)
            self.batches += range(first, first + steps + 3)
            return self.seconds

    order = []
    one, two = Recorded(0.1), Recorded(0.2, 0.3)
    assert np.array(alternate([one, two], Options(rounds=2))).tolist() == [[0.1, 0.1], [0.3, 0.3]]
    assert order[-4:] == [one, two, two, one]
    assert one.batches == two.batches == sorted(set(one.batches))


def test_zipf_ids_follow_their_law_over_shuffled_rows():
    ids = Workload(tables=2, features=2, rows=1000, batch=5000, bag=20).ids(0)
    counts = [np.bincount(feature.ravel()) for feature in ids]
    law = np.arange(1, 1001) ** -1.05
    np.testing.assert_allclose(np.sort(counts[0])[:-6:-1] / 100_000, law[:5] / law.sum(), rtol=0.06)
    assert counts[0].argmax() != counts[1].argmax()
