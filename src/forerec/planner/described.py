"""A planning problem written out as settings, for a model that need not exist yet."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, get_args

from forerec.errors import PlanError
from forerec.planner import checks
from forerec.planner.access import Access
from forerec.planner.constraint import Constraint
from forerec.planner.plan import Plan
from forerec.planner.planning import plan_tables
from forerec.planner.problem import DEFAULT_BATCH_SIZE
from forerec.planner.topology import Topology
from forerec.specs import MAX_ROWS, MAX_WIDTH, DataType, PoolingType, Rule, TableSpec

_POOLINGS = {pooling.name.lower(): pooling for pooling in PoolingType} | {"sequence": None}
_DATA_TYPES = {data_type.name.lower(): data_type for data_type in DataType}
_ACCESS = ("ids_per_bag", "exponent")
_CONSTRAINT = tuple(each.name for each in dataclasses.fields(Constraint))


@dataclass
class Described:
    """The arguments of `plan_tables`, with those of its `Topology` still open to additions."""

    specs: list[TableSpec] = field(default_factory=list)
    statistics: dict[str, Access] = field(default_factory=dict)
    constraints: dict[str, Constraint] = field(default_factory=dict)
    topology: dict[str, Any] = field(default_factory=dict)
    optimizer: Rule = "rowwise_adagrad"
    batch_size: int = DEFAULT_BATCH_SIZE

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """From a TOML file: `[[tables]]`, and optionally `[topology]`, `optimizer` and `batch_size`."""
        _known("the file", settings, ("tables", "topology", "optimizer", "batch_size"))
        described = cls(
            topology=_known(
                "[topology]", settings.get("topology", {}), (f.name for f in dataclasses.fields(Topology))
            ),
            optimizer=checks.choice("optimizer", settings.get("optimizer", cls.optimizer), get_args(Rule)),
            batch_size=settings.get("batch_size", cls.batch_size),
        )
        if not isinstance(settings.get("tables"), list):
            raise PlanError("give each table a [[tables]] section, with its name, rows and width")
        for number, table in enumerate(settings["tables"], 1):
            try:
                described._add(table)
            except PlanError as error:
                raise PlanError(f"[[tables]] number {number}: {error}") from None
        return described

    def plan(self, inference: bool = False, **topology: Any) -> Plan:
        """`topology` adds to the described one."""
        return plan_tables(
            self.specs,
            Topology(**self.topology | topology),
            self.constraints,
            optimizer=None if inference else self.optimizer,
            batch_size=self.batch_size,
            statistics=self.statistics,
        )

    def _add(self, table: Any) -> None:
        table = _known("it", table, ("name", "rows", "width", "pooling", "data_type", *_ACCESS, *_CONSTRAINT))
        name = table.get("name")
        if not isinstance(name, str):
            raise PlanError(f"name must be text, not {name!r}")
        self.specs.append(
            TableSpec(
                name=name,
                rows=checks.integer("rows", table.get("rows"), 1, MAX_ROWS),
                width=checks.integer("width", table.get("width"), 1, MAX_WIDTH),
                features=(name,),
                pooling=_POOLINGS[checks.choice("pooling", table.get("pooling", "sum"), _POOLINGS)],
                data_type=_DATA_TYPES[
                    checks.choice("data_type", table.get("data_type", "fp32"), _DATA_TYPES)
                ],
            )
        )
        self.statistics[name] = Access(**{key: table[key] for key in _ACCESS if key in table})
        self.constraints[name] = Constraint(**{key: table[key] for key in _CONSTRAINT if key in table})


def _known(label: str, section: Any, keys: Iterable[str]) -> dict[str, Any]:
    known = list(keys)
    if not isinstance(section, Mapping):
        raise PlanError(f"{label} must be a section of settings, not {section!r}")
    if unknown := [key for key in section if key not in known]:
        raise PlanError(f"{label} has no setting {unknown[0]!r}; it has {', '.join(known)}")
    return dict(section)
