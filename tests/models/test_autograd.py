"""Less usual uses of autograd give what plain PyTorch gives, or an error."""

import pytest
import torch

import forerec as fr
from forerec.models import layers
from forerec.models.interaction import factorise

KEYS = ["a", "b", "c"]


def built(kind):
    torch.manual_seed(0)
    tables = fr.EmbeddingBagCollection([fr.EmbeddingBagConfig(20, 5, key) for key in KEYS])
    sparse = fr.KeyedJaggedTensor.from_dict({key: torch.randint(20, (9,)) for key in KEYS})
    return kind(tables, 4), torch.randn(9, 4, requires_grad=True), sparse


@pytest.mark.parametrize("kind", [fr.models.DLRM, fr.models.DCNv2, fr.models.DeepFM])
def test_a_gradient_penalty_is_the_same_through_fused_layers(kind, monkeypatch):
    def gradients(least_work):
        monkeypatch.setattr(layers, "_LEAST_WORK", least_work)
        model, dense, sparse = built(kind)
        loss = model(dense, sparse).sum()
        first = torch.autograd.grad(loss, [dense, *fr.dense_parameters(model)], create_graph=True)
        (loss + sum(each.square().sum() for each in first)).backward()
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients(0), gradients(2**62), rtol=1e-4, atol=1e-4)


def test_the_interactions_second_derivative_is_torchs():
    def plain(dense, sparse):
        vectors = torch.cat([dense[:, None], sparse], 1)
        return torch.cat([dense, (vectors @ vectors.mT)[:, *torch.triu_indices(4, 4, 1)]], 1)

    def second(interact):
        first = torch.autograd.grad(interact(*inputs).sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    inputs = torch.randn(6, 5, requires_grad=True), torch.randn(6, 3, 5, requires_grad=True)
    torch.testing.assert_close(second(fr.dot_interaction), second(plain))


def test_the_pair_sums_second_derivative_is_torchs_and_a_short_dense_input_is_refused():
    def second(joined, sums):
        first = torch.autograd.grad(joined.square().sum() + sums.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    dense, pooled = inputs = torch.randn(6, 2, requires_grad=True), torch.randn(6, 15, requires_grad=True)
    a, b, c = pooled.split(5, 1)
    expected = second(torch.cat(inputs, 1), a * b + a * c + b * c)
    torch.testing.assert_close(second(*factorise(dense, pooled, 5)), expected, rtol=1e-4, atol=1e-3)
    with pytest.raises(RuntimeError, match="must match"):
        factorise(dense[:5], pooled, 5)


def test_a_lookups_second_derivative_is_refused():
    model, *inputs = built(fr.models.DLRM)
    with pytest.raises(fr.UsageError, match="no second derivative"):
        torch.autograd.grad(model(*inputs).sum(), list(model.tables.parameters()), create_graph=True)


@pytest.mark.parametrize("asked", [[], ["a"], ["b"], ["b", "c"], KEYS])
def test_backward_trains_only_the_tables_among_its_inputs(asked):
    def after(make_optimizer):
        model, *inputs = built(fr.models.DCNv2)
        optimizer, tables = make_optimizer(model.tables), model.tables.embedding_bags
        model(*inputs).sum().backward(inputs=[model.output.bias, *(tables[key].weight for key in asked)])
        optimizer.step()
        return model.tables.state_dict()

    expected = after(lambda tables: torch.optim.SGD(tables.parameters(), lr=1))
    torch.testing.assert_close(after(lambda tables: fr.optim.SGD(tables, lr=1)), expected)


def test_grad_leaves_no_gradient_with_the_tables_and_cannot_give_theirs():
    tables = fr.EmbeddingBagCollection([fr.EmbeddingBagConfig(3, 2, "a")], is_weighted=True)
    optimizer, weight = fr.optim.SGD(tables, lr=1), tables.embedding_bags["a"].weight
    before, weights = weight.clone(), torch.ones(2, requires_grad=True)
    batch = fr.KeyedJaggedTensor(["a"], torch.tensor([0, 2]), weights, torch.tensor([2]))
    (found,) = torch.autograd.grad(tables(batch).values().sum(), [weights])
    optimizer.step()
    torch.testing.assert_close((found, weight), (before[[0, 2]].sum(1), before))
    with pytest.raises(fr.UsageError, match="only within step"):
        torch.autograd.grad(tables(batch).values().sum(), [weight])


@pytest.mark.parametrize("kind", [fr.models.DLRM, fr.models.DeepFM])
def test_a_compiled_model_trains_as_it_does_uncompiled(kind):
    def after(wrap):
        model, *inputs = built(kind)
        optimizer = fr.optim.SGD(model, lr=1)
        wrap(model)(*inputs).sum().backward()
        optimizer.step()
        return model.tables.state_dict(), [each.grad for each in fr.dense_parameters(model)]

    torch.testing.assert_close(after(lambda m: torch.compile(m, backend="aot_eager")), after(lambda m: m))
