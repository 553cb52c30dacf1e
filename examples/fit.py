"""The loop that both custom models share. It runs alone, or on every rank under torchrun."""

import argparse
import math
import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn

import forerec as fr

BATCH_SIZE = 512  # Over all ranks.

# The features and labels of the samples with these numbers.
Samples = Callable[[torch.Tensor], tuple[fr.KeyedJaggedTensor, torch.Tensor]]


def fit(build: Callable[[], nn.Module], samples: Samples, train: torch.Tensor, test: torch.Tensor) -> None:
    """Train the model on the samples numbered in `train`, and print its metrics on those in `test`."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    epochs = parser.parse_args().epochs
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")

    def batches(numbers: torch.Tensor) -> Iterator[tuple[fr.KeyedJaggedTensor, torch.Tensor]]:
        return (samples(batch[rank::ranks]) for batch in numbers.split(BATCH_SIZE))

    torch.manual_seed(0)
    with torch.device("meta"):
        model = build()
    model = fr.shard(model, fr.plan(model, fr.Topology(ranks, "cpu"), batch_size=BATCH_SIZE))
    optimizers = [
        fr.optim.RowWiseAdagrad(model, lr=0.05, eps=0.3 / BATCH_SIZE),
        torch.optim.Adam(fr.dense_parameters(model), lr=0.003, eps=1e-5),
    ]

    for epoch in range(epochs):
        order = torch.randperm(len(train), generator=torch.Generator().manual_seed(epoch))
        for features, labels in fr.prefetch(model, batches(train[order])):
            losses = nn.functional.binary_cross_entropy_with_logits(model(features), labels, reduction="none")
            fr.mean_loss(losses, model).backward()
            if math.isfinite(fr.clip_grad_norm_(model, max_norm=1.0)):
                for optimizer in optimizers:
                    optimizer.step()
            model.zero_grad()

        metrics = fr.BinaryMetrics()
        with torch.no_grad():
            for features, labels in fr.prefetch(model, batches(test)):
                metrics.update(model(features), labels)
        result = metrics.merged(model).result()
        if rank == 0:
            print(f"epoch {epoch + 1}: test AUC {result['auc']:.4f}, log loss {result['logloss']:.4f}")
    if ranks > 1:
        dist.destroy_process_group()
