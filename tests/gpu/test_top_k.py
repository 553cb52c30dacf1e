import pytest
import torch

import forerec as fr
from tests.support.tables import one_table


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_gpu_finds_the_rows_and_scores_of_the_cpu(gpu, precision):
    model = fr.quantize(one_table(500, 12), precision)
    queries, exclude = torch.randn(5, 12), [range(at, 500, 3) for at in range(5)]
    expected = fr.top_k(model, "t", queries, 10, exclude)
    found = fr.top_k(model.to("cuda"), "t", queries.to("cuda"), 10, exclude)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
