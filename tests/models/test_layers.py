import copy
import itertools
import random

import pytest
import torch
from torch import nn

from forerec.kernels.cpu import dense, products
from forerec.models import layers
from tests.support.tables import threads


@pytest.fixture(autouse=True, params=[16, 64])
def kernel_at_every_size(request, monkeypatch):
    """LLVM compiles either tile for any processor."""
    monkeypatch.setattr(layers, "_LEAST_WORK", 0)
    for module in (dense, products):
        monkeypatch.setattr(module, "LANES", request.param)


def drawn(seed):
    rng, modules = random.Random(seed), []
    torch.manual_seed(seed)
    widths = [rng.choice([1, 5, 16, 17, 64, 79, 130, 257, 300]) for _ in range(rng.randint(2, 5))]
    for before, after in itertools.pairwise(widths):
        modules += [nn.Linear(before, after), *rng.choice([[], [nn.ReLU()], [nn.ReLU()], [nn.SiLU()]])]
    rows = rng.choice([1, 5, 6, 7, 97, 600])
    return nn.Sequential(*modules), torch.randn(widths[0], rows).T.requires_grad_(seed % 3 > 0)


def results(run, model, values):
    output = run(values)
    wanted = [tensor for tensor in (values, *model.parameters()) if tensor.requires_grad]
    return [output, *torch.autograd.grad(output.sin().sum(), wanted)]


@pytest.mark.parametrize("seed", range(40))
def test_values_and_gradients_equal_torchs_in_double_precision_on_any_threads(seed):
    model, values = drawn(seed)
    exact = copy.deepcopy(model).double()
    expected = results(exact, exact, values.double())
    with threads(1):
        found = results(lambda given: layers.through(given, [model]), model, values)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)
    if not any(isinstance(module, nn.SiLU) for module in model):
        assert "Fused" in found[0].grad_fn.name()
        with threads(3):
            again = results(lambda given: layers.through(given, [model]), model, values)
        assert all(map(torch.equal, again, found))


def test_a_frozen_rows_result_does_not_depend_on_its_batch():
    model = nn.Sequential(nn.Linear(300, 70), nn.ReLU(), nn.Linear(70, 1)).requires_grad_(False)
    values = torch.randn(203, 300)
    expected, (step,) = model(values), layers.frozen([model])
    torch.testing.assert_close([step(values), model(values)], [expected, expected])
    for size in (1, 7, 16, 17):
        assert torch.equal(torch.cat([step(part) for part in values.split(size)]), step(values))


def test_a_relu_passes_nan_on_and_may_be_shared():
    relu, values = nn.ReLU(), torch.randn(9, 4)
    model, values[0, 0] = nn.Sequential(nn.Linear(4, 20), relu, nn.Linear(20, 20), relu), torch.nan
    torch.testing.assert_close(layers.through(values, [model]), model(values), equal_nan=True)


@pytest.mark.parametrize(
    "hook", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"]
)
@pytest.mark.parametrize("hooked", ["", "0", "1"])
def test_hooks_are_called(hook, hooked):
    model, seen = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1)), []
    getattr(model.get_submodule(hooked), hook)(lambda *_: seen.append(1))
    layers.through(torch.randn(2, 4, requires_grad=True), [model]).sum().backward()
    assert seen == [1]


@pytest.mark.parametrize("freeze", [False, True])
def test_what_the_kernel_cannot_compute_is_left_to_torch(freeze):
    def run(model, values):
        with torch.no_grad():
            return layers.frozen([model])[0](values) if freeze else layers.through(values, [model])

    layer = nn.Linear(4, 3)
    for values in (torch.randn(4), torch.randn(2, 5, 4), torch.randn(0, 4)):
        torch.testing.assert_close(run(layer, values), layer(values))
    with torch.autocast("cpu", torch.bfloat16):
        assert run(layer, torch.randn(2, 4)).dtype == torch.bfloat16
    assert run(nn.Linear(4, 3).double(), torch.randn(2, 4).double()).dtype == torch.float64
    for model, width in ((layer, 5), (nn.Sequential(layer, nn.Linear(4, 1)), 4)):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            run(model, torch.randn(2, width))
