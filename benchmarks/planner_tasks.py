"""One rank's lookup and update of the same tables under several plans."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import forerec as fr
from benchmarks.sides import Task
from benchmarks.workloads import TABLE_RATE, ZIPF_EXPONENT, Workload
from forerec.planner import Access, Constraint, Topology
from forerec.tables.planning import plan

PLANS = {
    "planned": Constraint(),
    "replicated": Constraint("replicated"),
    "one rank": Constraint("table", ranks=[0]),
    **{
        f"{sharding} {exchange}": Constraint(sharding, exchange=exchange)
        for sharding in ("table", "row", "column")
        for exchange in ("rows", "pooled")
    },
}


class ManyPlans(Task):
    def __init__(self, workload: Workload) -> None:
        self.workload, self.keys = workload, workload.keys()
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.samples = slice(rank * workload.batch // ranks, (rank + 1) * workload.batch // ranks)
        statistics = dict.fromkeys(self.keys, Access(workload.bag, ZIPF_EXPONENT))
        self.plans, self.models = [], {}
        for name, constraint in PLANS.items():
            torch.manual_seed(0)
            configs = workload.configs(fr)
            tables = fr.EmbeddingBagCollection(configs, device="meta")
            constraints = {config.name: constraint for config in configs}
            chosen = plan(
                tables, Topology(ranks), constraints, batch_size=workload.batch, statistics=statistics
            )
            model = fr.shard(tables, chosen)
            self.plans.append(chosen)
            self.models[name] = model, fr.optim.RowWiseAdagrad(model, lr=TABLE_RATE)

    def estimates(self) -> np.ndarray:
        return np.array([chosen.step_seconds for chosen in self.plans])

    def same_as_planned(self) -> np.ndarray:
        ways = [
            [(each.exchange, each.shards) for each in chosen.placements.values()] for chosen in self.plans
        ]
        return np.array([each == ways[0] for each in ways])

    def choose(self, name: str) -> None:
        self.model, self.optimizer = self.models[name]

    def inputs(self, step: int) -> Any:
        return self.workload.bags(step, self.samples)

    def lookup(self, inputs: Any) -> torch.Tensor:
        return self.model(fr.KeyedJaggedTensor(self.keys, inputs[0], lengths=inputs[1])).values()

    def step(self, inputs: Any) -> None:
        pooled = self.lookup(inputs)
        pooled.backward(pooled.detach())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def evidence(self) -> dict[str, np.ndarray]:
        self.step(self.inputs(0))
        with torch.no_grad():
            return {"the lookup after a step": self.lookup(self.inputs(0)).numpy()}
