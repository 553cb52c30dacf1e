"""Torch's own list of tensor operations, on a table's weight and gradient: none silently does nothing.

Each operation is tried with many forms of arguments on an ordinary tensor. Every call that torch accepts is
then made on a handle, and must have the same result and effect, or raise.
"""

import copy
import functools
import io
import itertools
import operator
import re
import types
from collections.abc import Iterator

import pytest
import torch
from torch import nn
from torch.overrides import get_testing_overrides, resolve_name
from torch.utils._pytree import tree_leaves, tree_map_only

import forerec as fr
from forerec.handles import Handle
from tests.support.tables import features, one_table, placed, weights_of

pytestmark = pytest.mark.filterwarnings("ignore")

VALUES = torch.tensor([[7, -2, 1, 3], [-2, 9, -1, 1], [1, -1, 6, 2], [3, 1, 2, 5]]) / 10  # Positive definite.
OTHER, ROWS = torch.arange(1, 17).view(4, 4) / 20, torch.tensor([2, 0, 3, 1])
FORMS = [  # Of the function f, the tensor t, and another matrix m.
    lambda f, t, m: f(t),
    lambda f, t, m: f(t, m),
    lambda f, t, m: f(m, t),
    lambda f, t, m: f(t, m, m + 1),
    lambda f, t, m: f(m, t, m + 1),
    lambda f, t, m: f(t, 1),
    lambda f, t, m: f(t, 0.5),
    lambda f, t, m: f(t, m[0, 0]),
    lambda f, t, m: f(t, 0, 1),
    lambda f, t, m: f(t, 0, 1, 2),
    lambda f, t, m: f(t, (2, 8)),
    lambda f, t, m: f(t, ROWS),
    lambda f, t, m: f(ROWS[None], t),
    lambda f, t, m: f(t, ROWS, m),
    lambda f, t, m: f(t, (ROWS,), m),
    lambda f, t, m: f(t, m > 0.5, 3.0),
    lambda f, t, m: f(t, 0, ROWS),
    lambda f, t, m: f(t, 0, ROWS, m),
    lambda f, t, m: f(t, 0, ROWS[None], m),
    lambda f, t, m: f(t, lambda x: x + 1),
    lambda f, t, m: f(t, m, lambda x, y: x + y),
    lambda f, t, m: f(m, t, lambda x, y: x + y),
    lambda f, t, m: f(t, m, m, lambda x, y, z: x + y),
    lambda f, t, m: f([t, m]),
    lambda f, t, m: f([t], 0.5),
    lambda f, t, m: f([t], [m]),
    lambda f, t, m: f([m], [t]),
    lambda f, t, m: f([t], [m], alpha=2),
    lambda f, t, m: f(m, out=t),
    lambda f, t, m: f(m, m + 1, out=t),
]
LEFT_OUT = re.compile(
    "storage|data_ptr|set_|resize|__dlpack__|__reduce_ex__|state__"  # They concern memory.
    "|__repr__|__hash__|__format__|__dir__"  # They concern the Python object.
    "|distributed"  # They need ranks: see test_dense_replicas.py.
    "|backward|register_|requires_grad_"  # They concern autograd.
    "|empty|new$"  # Their values are not set.
    "|fbgemm|mkldnn|batch_norm|ldl_"  # Arguments of the wrong shape are not checked, and may end the process.
)


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def method(name, tensor, *arguments, **options):
    assert isinstance(tensor, torch.Tensor)
    return getattr(tensor, name)(*arguments, **options)


def operations():
    """By name. A method is looked up on its first argument, as in a user's call."""
    found = {resolve_name(each) or each.__name__: each for each in get_testing_overrides()}
    for name in dir(torch.Tensor):
        if isinstance(getattr(torch.Tensor, name), types.MethodDescriptorType | types.FunctionType):
            found[f"torch.Tensor.{name}"] = None
    found |= {f"torch.{name}": getattr(torch, name) for name in dir(torch) if name.startswith("_foreach")}
    found |= {f"init.{name}": getattr(nn.init, name) for name in nn.init.__all__ if name.endswith("_")}
    found |= {"saved": saved, "deepcopy": copy.deepcopy, "from_dlpack": torch.from_dlpack}
    for name, function in sorted(found.items()):
        owner, _, last = name.rpartition(".")
        if owner == "torch.Tensor":
            function = functools.partial(method, last)
        elif last == "__get__":
            function = operator.attrgetter(last := owner.rpartition(".")[2])
        private = last.startswith("_") and not last.startswith(("__", "_foreach"))
        if not private and not LEFT_OUT.search(name):
            yield name, function


def outcome(call, tensor):
    """What the call gives, and what it makes of its other argument."""
    torch.default_generator.manual_seed(0)
    result = call(tensor, other := OTHER.clone())
    return list(result) if isinstance(result, Iterator) else result, other


@functools.cache
def accepted_calls():
    """Each call that torch accepts, with its name, its outcome, and the tensor after it."""
    calls = []
    for (name, function), form in itertools.product(operations(), FORMS):
        call, tensor = functools.partial(form, function), VALUES.clone()
        try:
            calls.append((f"{name}, form {FORMS.index(form)}", call, outcome(call, tensor), tensor))
        except Exception:
            continue
    assert len(calls) > 2500
    return calls


def assert_alike(found, expected, name):
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert repr(ours) == repr(theirs), name
        elif not (
            theirs.layout is torch.strided
            and theirs.dtype is torch.float32
            and torch.equal(ours := ours.clone(), theirs)
        ):
            torch.testing.assert_close(ours, theirs, equal_nan=True, msg=name)


@pytest.mark.parametrize("tier", ["device", "host"])
def test_an_operation_on_a_gradient_has_torchs_result_and_reaches_the_step_or_raises(tier):
    model, batch = placed(one_table(4), tier=tier), features(x=[[0], [1], [2], [3]])
    optimizer, changes, cleared = fr.optim.SGD(model, 1.0), set(), True
    for name, call, expected, after in accepted_calls():
        if cleared:
            optimizer.zero_grad()
            model(batch).values().backward(VALUES)
        try:
            found, cleared = outcome(call, model.tables[0].weight.grad), True
        except (TypeError, RuntimeError) as error:
            cleared = tier == "device"
            assert re.search(
                "subclasses|" + ("assign to .grad" if cleared else "assign|is sharded"), str(error)
            ), name
            continue
        assert_alike(found if tier == "device" else without_handles(found, after), expected, name)
        if not torch.equal(after, VALUES):
            changes.add(name.split(",")[0])
            fr.write_rows(model, "t", range(4), torch.zeros(4, 4))
            optimizer.step()
            assert_alike(weights_of(model), -after, name)
    assert {"torch.Tensor.div_", "torch.Tensor.zero_", "torch._foreach_mul_"} <= changes
    assert tier == "host" or len(changes) > 300


def without_handles(found, values):
    """An operation may give the handle itself, which cannot be read. It stands for `values`."""
    return tree_map_only(Handle, lambda handle: values, found)


def test_an_operation_on_a_weight_that_is_no_tensor_raises_unless_it_needs_no_values():
    model = placed(one_table(4), tier="host")
    weight, refused = model.tables[0].weight.detach(), 0
    for name, call, expected, after in accepted_calls():
        try:
            found = outcome(call, weight)
        except (TypeError, RuntimeError) as error:
            assert re.search("subclasses|forerec.read_rows", str(error)), name
            refused += 1
        else:
            assert_alike((without_handles(found, VALUES), VALUES), (expected, after), name)
    assert refused > 2500
