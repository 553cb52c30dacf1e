"""What holds of every plan, on seeded random problems."""

import dataclasses
import random
import re

import pytest

from benchmarks.planner_optimum import gap
from forerec.errors import PlanError
from forerec.planner import Access, Constraint, Plan, Topology, plan_tables
from forerec.specs import DataType, PoolingType
from tests.planner.cases import bytes_by_rank, memory_by_host, table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SHARDINGS = ["table", "row", "column", "grid", "replicated"]


def random_constraint(rng, world_size, disk):
    def maybe(*values):
        return rng.choice(values) if rng.random() < 0.4 else None

    sharding, tier = maybe(*SHARDINGS), maybe("device", "host", "disk" if disk else "host")
    cache_rows = None if tier == "device" or rng.random() < 0.5 else maybe(1, 7, 1000)
    if sharding == "replicated":
        return Constraint(sharding, tier, cache_rows, maybe("rows"))
    ranks = maybe(rng.sample(range(world_size), rng.randint(1, world_size)))
    return Constraint(sharding, tier, cache_rows, maybe("rows", "pooled"), ranks)


def random_problem(seed):
    rng = random.Random(seed)
    specs = [
        table(
            f"t{index}",
            rows=int(10 ** rng.uniform(0, rng.choice([1, 6, 10]))),
            width=rng.choice([1, 3, 16, 33, 128]),
            features=tuple(f"f{index}.{n}" for n in range(rng.choice([0, 1, 1, 1, 3]))),
            collection=rng.choice(["", "a.b"]),
            data_type=rng.choice(list(DataType)),
            pooling=rng.choice([*PoolingType, None]),
            weighted=rng.random() < 0.2,
        )
        for index in range(rng.randint(1, 6))
    ]
    total = sum(spec.rows * spec.width * 4 for spec in specs)
    per_host, hosts = rng.randint(1, 4), rng.choice([1, 1, 2, 3])
    device_type = rng.choice(["cpu", "cuda"])
    capped = device_type == "cuda" or rng.random() < 0.3
    topology = Topology(
        per_host * hosts,
        device_type,
        ranks_per_host=per_host,
        host_memory=int(total * 10 ** rng.uniform(-1, 1) / hosts),
        device_memory=int(total * 10 ** rng.uniform(-1, 1) / (per_host * hosts)) if capped else None,
        disk=rng.choice([0, 10**6, 10**15, 10**15]),
        headroom=rng.choice([0, 0.2]),
        inter_host_bandwidth=rng.choice([None, 1e12]),
    )
    constraints = {s.key: random_constraint(rng, topology.world_size, topology.disk) for s in specs[::2]}
    options = {
        "optimizer": rng.choice([None, "sgd", "adagrad", "rowwise_adagrad", "adam"]),
        "batch_size": rng.choice([1, 256, 65_536]),
        "statistics": {
            feature: Access(rng.choice([0, 0.1, 1, 40]), rng.choice([0, 0.7, 1, 3]))
            for spec in specs
            for feature in spec.features
        },
    }
    return specs, topology, constraints, options


def plan_following_remedies(specs, topology, constraints, options):
    """A refusal must name a budget that works. Each of the two budgets can be short."""
    for _ in range(2):
        try:
            return plan_tables(specs, topology, constraints, **options)
        except PlanError as error:
            name, size = re.search(r"raise (\w+) to ([\d,]+) bytes", str(error)).groups()
            assert int(size.replace(",", "")) > getattr(topology, name)
            topology = dataclasses.replace(topology, **{name: int(size.replace(",", ""))})
    return plan_tables(specs, topology, constraints, **options)


def check_problem(seed):
    specs, topology, constraints, options = random_problem(seed)
    plan = plan_following_remedies(specs, topology, constraints, options)
    topology = plan.topology
    assert list(plan.placements) == [spec.key for spec in specs]
    for spec in specs:
        placement, wanted = plan.placements[spec.key], constraints.get(spec.key, Constraint())
        placement.check(spec, topology.world_size)
        assert placement.reason
        assert placement.sharding == (wanted.sharding or placement.sharding)
        assert placement.exchange == (wanted.exchange or (placement.exchange if spec.pooling else "rows"))
        for shard in placement.shards:
            assert shard.tier == (wanted.tier or shard.tier)
            assert shard.cache_rows == (wanted.cache_rows or shard.cache_rows)
            assert shard.rank in (wanted.ranks or range(topology.world_size))
            assert shard.tier != "disk" or topology.disk
            assert shard.tier != "host" or topology.device_type == "cuda" or wanted.tier or wanted.cache_rows
    device = bytes_by_rank(plan, specs, "device")
    assert [rank.device_bytes for rank in plan.estimates] == device
    assert [rank.disk_bytes for rank in plan.estimates] == bytes_by_rank(plan, specs, "disk")
    assert topology.device_memory is None or max(device) <= topology.device_memory
    assert max(memory_by_host(plan, specs)) <= topology.host_memory
    assert Plan.from_json(plan.to_json()) == plan
    return plan, specs, constraints, options


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_plans_cover_tables_and_keep_constraints_and_budgets(first):
    for seed in range(first, first + 20):
        check_problem(seed)


def test_equal_arguments_give_an_equal_plan_in_any_order_of_constraints():
    for seed in range(200, 215):
        plan, specs, constraints, options = check_problem(seed)
        assert plan_tables(specs, plan.topology, dict(reversed(constraints.items())), **options) == plan


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 7])
def test_every_sharding_works_on_tiny_and_odd_tables(sharding, world_size):
    for rows, width in [(1, 1), (1, 5), (2, 1), (3, 2), (29, 13)]:
        spec = table("t", rows, width)
        placement = plan_tables([spec], Topology(world_size), {"t": Constraint(sharding)}).placements["t"]
        placement.check(spec, world_size)
        grid = len(placement.row_groups), len(placement.column_groups)
        if sharding == "grid":
            assert grid[0] >= min(2, rows) and grid[1] == min(2, width)
        else:
            split = {"row": (min(world_size, rows), 1), "column": (1, min(world_size, width))}
            assert grid == split.get(sharding, (1, 1))
        assert len({shard.rank for shard in placement.shards}) == min(world_size, len(placement.shards))


def test_small_cases_are_near_the_exhaustive_optimum():
    gaps = [gap(seed) for seed in range(9)]
    assert min(gaps) > -1e-9  # Otherwise the listing misses placements.
    assert max(gaps) < 0.05
