"""A program for torchrun: trains one scenario and leaves each rank's results in a folder."""

import os
import sys
from pathlib import Path

import safetensors.torch
import torch.distributed as dist

from forerec.checkpoint import full_state_dict, save
from tests.ranks import product
from tests.ranks.scenario import Scenario
from tests.support.workers import GROUP_TIMEOUT

SCENARIO = Scenario(seed=3, rule="adam", pooling="mean", sharding="row", meta=True, local_sizes=(6, 3))

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo", timeout=GROUP_TIMEOUT)
    group = dist.group.WORLD
    model, optimizers = product.build(group, SCENARIO)
    namespace = {"namespace": os.readlink("/proc/self/ns/net")}
    safetensors.torch.save_file(full_state_dict(model), folder / f"start-{group.rank()}", namespace)
    product.fit(SCENARIO, model, optimizers, product.local_batches(group, SCENARIO))
    save(folder / "end", model, optimizers)
    dist.destroy_process_group()
