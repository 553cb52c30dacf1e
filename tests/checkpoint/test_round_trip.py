from pathlib import Path

import pytest
import torch

import forerec as fr
from forerec.checkpoint import full_state_dict, load, load_full_state_dict, manifest, save
from forerec.tables import named_tables
from forerec.tables.planning import plan
from tests.checkpoint.support import Small, assert_same, step, trained

SAMPLE = Path(__file__).parents[1] / "samples" / "checkpoint-v1"
BUILDERS = {
    "sgd": lambda m: [fr.optim.SGD(m, 0.1), torch.optim.SGD(fr.dense_parameters(m), 0.1, momentum=0.9)],
    "adagrad": lambda m: [fr.optim.Adagrad(m, 0.1), torch.optim.Adagrad(fr.dense_parameters(m))],
    "rowwise": lambda m: [fr.optim.RowWiseAdagrad(m, 0.1), torch.optim.NAdam(fr.dense_parameters(m))],
    "three": lambda m: [
        fr.optim.Adam(m, 0.1),
        torch.optim.AdamW(m.head[0].named_parameters(), lr=torch.tensor(0.1), amsgrad=True),
        torch.optim.AdamW(
            [{"params": m.head[1].parameters(), "lr": 0.3}, {"params": m.head[2].parameters()}]
        ),
    ],
    "stock over tables": lambda m: [torch.optim.Adam(m.parameters())],
    "nested state": lambda m: [torch.optim.LBFGS(m.head.parameters(), max_iter=2)],
}


@pytest.mark.parametrize(
    ("builder", "data_type"), [*((name, fr.DataType.FP32) for name in BUILDERS), ("sgd", fr.DataType.BF16)]
)
def test_a_resumed_run_is_bit_identical(tmp_path, builder, data_type):
    first, second = Small(data_type=data_type), Small(data_type=data_type)
    optimizers, others = BUILDERS[builder](first), BUILDERS[builder](second)
    step(first, optimizers)
    step(second, others, (7, 8, 9))
    second.head[0].weight.data = second.head[0].weight.data.t().contiguous().t()
    save(tmp_path, first, optimizers, extra={"epoch": 2, "best": float("inf")}, piece_bytes=40)
    assert load(tmp_path, second, others[::-1]) == {"epoch": 2, "best": float("inf")}
    assert_same(second.state_dict(), first.state_dict())
    second.head[0].weight.data = second.head[0].weight.data.contiguous()
    for ids in [(1, 2, 7), (5, 1, 8)]:
        step(first, optimizers, ids)
        step(second, others, ids)
    assert_same(second.state_dict(), first.state_dict())


def test_sparse_optimizer_state_survives(tmp_path):
    layers = [torch.nn.Embedding(9, 2, sparse=True) for _ in range(2)]
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9) for layer in layers]
    layers[0](torch.tensor([3, 3, 4])).sum().backward()
    optimizers[0].step()
    save(tmp_path, layers[0], optimizers[0])
    load(tmp_path, layers[1], optimizers[1])
    saved, loaded = (o.state[e.weight]["momentum_buffer"] for o, e in zip(optimizers, layers, strict=True))
    assert loaded.is_sparse and torch.equal(loaded.to_dense(), saved.to_dense())


def test_schedulers_resume_from_their_saved_keys(tmp_path):
    (model, optimizers), (other, others) = trained(), trained(1)
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = 0.4
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5)
    save(tmp_path, model, optimizers)
    load(tmp_path, other, others)
    for optimizer in others:
        group = optimizer.param_groups[0]
        assert (group["lr"], group["initial_lr"], group["betas"]) == (0.2, 0.4, (0.9, 0.999))
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / n, last_epoch=3)
        assert group["lr"] == 0.1


def test_pieces_are_bounded(tmp_path):
    save(tmp_path, *trained(rows=2_000, hidden=1_500), piece_bytes=10_000)
    sizes = [file.stat().st_size for file in tmp_path.glob("*/*.safetensors")]
    assert sum(sizes) > 150_000 and max(sizes) < 11_000


def on_tier(tier, folder, **options):
    model = Small(device="meta", **options)
    constraints = {"item": fr.Constraint(tier=tier, cache_rows=None if tier == "device" else 4)}
    model = fr.shard(model, plan(model, fr.Topology(1, "cpu"), constraints), storage_dir=folder)
    return model, [fr.optim.Adam(model, lr=0.1)]


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_only_written_rows_are_saved_and_the_others_need_the_same_initialiser(tmp_path, tier):
    (model, optimizers), folder = on_tier(tier, tmp_path), tmp_path / "saved"
    for ids in [(20, 2, 8), (3, 29, 2), (11, 12, 8)]:
        step(model, optimizers, ids)
    save(folder, model, optimizers)
    assert sum(piece["count"] for piece in manifest.read(folder)["tables"]["tables.item"]["pieces"]) == 7
    step(model, optimizers, (2, 4, 29))
    for other, others in (on_tier("device", tmp_path), on_tier(tier, tmp_path)):
        step(other, others, (5, 6, 2))
        load(folder, other, others)
        step(other, others, (2, 4, 29))
        assert_same(full_state_dict(other), full_state_dict(model))
    for unlike in (Small(weight_init_max=3.0), Small(init_fn=torch.nn.init.normal_)):
        with pytest.raises(fr.InputError, match=r"only the written rows of table 'tables.item'"):
            load(folder, unlike)


def test_the_first_format_still_loads():
    model, optimizers = trained(rows=6)
    assert load(SAMPLE, model, optimizers) == {"epoch": 1}
    table = named_tables(model)["tables.item"]
    assert torch.equal(table.weight, torch.arange(24.0).view(6, 4))
    assert next(table.read_blocks(10_000)).state["exp_avg"].any(1).tolist() == [0, 1, 1, 0, 0, 1]
    assert (table.steps, optimizers[1].state[model.head[0].bias]["step"]) == (2, 2)


def test_a_full_state_dict_is_a_copy_of_the_state_dict():
    (model, _), other = trained(), Small()
    model.alias = model.tables
    other.alias = other.tables
    state = full_state_dict(model)
    assert list(state) == list(model.state_dict())
    load_full_state_dict(other, {name: tensor.double() for name, tensor in state.items()})
    for tensor in state.values():
        tensor.zero_()
    assert_same(other.state_dict(), model.state_dict())


def test_a_state_dict_that_does_not_fit_changes_nothing():
    model = Small()
    before, state = full_state_dict(model), Small(rows=31).state_dict()
    state["stray"] = state.pop("head.0.bias")
    with pytest.raises(
        fr.InputError, match=r"'head.0.bias' is missing.*no 'stray'.*\[31, 4\] in it, but \[30, 4\]"
    ):
        load_full_state_dict(model, state)
    with pytest.raises(fr.InputError, match="whole, plain tensor"):
        load_full_state_dict(model, Small(device="meta").state_dict())
    assert_same(model.state_dict(), before)
