"""Choosing an option and ranks for every table, so that the slowest rank ends its step soonest."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerec.planner.access import Floats
from forerec.planner.memory import Ledger, Limits, Ranks, host_share
from forerec.planner.options import Option, Options
from forerec.planner.topology import Topology

_ROUNDS = 3
_PAIRED_TABLES = 8  # The heaviest tables are also moved two at a time.
_TOTAL_WORK = 0.01  # Between plans whose slowest ranks are level, the one with less work in all wins.


class Pick(NamedTuple):
    option: Option
    ranks: Ranks  # [shards]


class Board(NamedTuple):
    """The time and memory that the tables placed so far take."""

    loads: Floats  # [ranks] seconds, beyond `everyone`.
    everyone: float
    ledger: Ledger

    def with_(self, pick: Pick, sign: int = 1) -> "Board":
        option, ranks = pick
        loads = self.loads + np.bincount(ranks, minlength=len(self.loads)) * (
            sign * option.owner * option.span / len(ranks)
        )
        device, host = option.sizes
        ledger = self.ledger.added(ranks, sign * device, sign * host)
        return Board(loads, self.everyone + sign * option.everyone, ledger)

    def score(self, pending: float = 0.0) -> float:
        """The step's seconds, if `pending` seconds of work still to come can be spread evenly."""
        mean = (float(self.loads.sum()) + pending) / len(self.loads)
        return self.everyone + max(float(self.loads.max()), mean) + _TOTAL_WORK * mean


class Search:
    """A start that fits (`fastest`, or `smallest` and `rebalance`), then `improve`."""

    def __init__(self, topology: Topology, tables: Sequence[Options], limits: Limits) -> None:
        self._topology, self._tables, self.limits = topology, tables, limits
        cheapest = [min(table.group(0), key=self._total_seconds) for table in tables]
        self._work = [option.owner * option.span for option in cheapest]
        self._heaviest = sorted(range(len(tables)), key=lambda index: -self._work[index])
        self.board = self._empty()
        self.picks: dict[int, Pick] = {}

    @property
    def fits(self) -> bool:
        return len(self.picks) == len(self._tables) and self.limits.covers(self.board.ledger.peak)

    def fastest(self) -> None:
        """Heaviest table first, each where it lengthens the step least. Stops at one that does not fit."""
        self.board, self.picks = self._insert(self._empty(), self._heaviest, preferred_only=True)

    def smallest(self, *, preferred: bool) -> None:
        """Each table where it leaves the fullest budget least full, whatever the limits.

        Tables go on their preferred tier, or else on their last with the least cache.
        """
        self.board, self.picks = self._empty(), {}
        groups = [table.group((table.preferred if preferred else table.every)[-1]) for table in self._tables]

        def urgency(index: int) -> tuple[int, float]:  # Tables that cannot be spread, large ones first.
            widest = max(groups[index], key=lambda option: option.span)
            return widest.span, -sum(float(sizes[0]) for sizes in widest.sizes)

        for index in sorted(range(len(groups)), key=urgency):
            self.picks[index] = self._emptiest(self._tables[index], groups[index])
            self.board = self.board.with_(self.picks[index])

    def _emptiest(self, table: Options, options: list[Option]) -> Pick:
        ledger, ranks = self.board.ledger, np.flatnonzero(table.allowed)
        hosts = ranks // self._topology.ranks_per_host
        turn = np.arange(len(ranks)) - np.searchsorted(hosts, hosts)  # Hosts take turns.
        by_device = self._topology.device_memory is not None and options[0].tier != "host"
        order = ranks[np.lexsort((ledger.host[hosts], turn, ledger.device[ranks] * by_device))]

        def fullness(pick: Pick) -> tuple[float, ...]:
            after = ledger.added(pick.ranks, *pick.option.sizes)
            device, host = after.peak
            return device * by_device, host, float(after.device.sum()), -pick.option.span

        # Copies and column groups take no less than row groups. Try the narrowest span and the widest few.
        wasteful_first = sorted(options, key=lambda o: (o.span, -o.layout.column_groups, o.layout.row_groups))
        by_span = {option.span: option for option in wasteful_first}
        first, *others = by_span.values()
        return min((_deal(option, order[: option.span]) for option in (first, *others[-3:])), key=fullness)

    def rebalance(self) -> None:
        """`fastest` from a start that fits. Tables not yet moved keep their memory, so none is left out."""
        board, pending = self._empty()._replace(ledger=self.board.ledger), sum(self._work)
        for index in self._heaviest:
            pending -= self._work[index]
            pick = self.picks[index]
            board = board._replace(ledger=board.with_(pick, -1).ledger)
            found = self._earliest(board, index, range(pick.option.choice + 1), pending)
            board, self.picks[index] = found or (board.with_(pick), pick)
        self.board = board

    def improve(self) -> None:
        """Take tables out, alone and in pairs, and put them back while that gives a better plan."""
        singles = [(index,) for index in self._heaviest]
        pairs = list(itertools.permutations(self._heaviest[:_PAIRED_TABLES], 2))
        moves = singles if self._topology.world_size == 1 else [*singles, *pairs]
        for _ in range(_ROUNDS):
            before = self.board.score()
            promoted = sum(self._move(move) for move in moves)
            if not promoted and self.board.score() > 0.995 * before:
                return

    def _move(self, indices: Sequence[int]) -> bool:
        """Whether these tables got an earlier choice than they had."""
        board = self.board
        for index in indices:
            board = board.with_(self.picks[index], -1)
        board, picks = self._insert(board, indices, preferred_only=False)
        if len(picks) < len(indices):
            return False
        gains = [self.picks[index].option.choice - picks[index].option.choice for index in indices]
        if min(gains) < 0 or (max(gains) == 0 and board.score() >= self.board.score() * (1 - 1e-9)):
            return False
        self.board = board
        self.picks.update(picks)
        return max(gains) > 0

    def _insert(
        self, board: Board, indices: Sequence[int], preferred_only: bool
    ) -> tuple[Board, dict[int, Pick]]:
        picks, pending = {}, sum(self._work[index] for index in indices)
        for index in indices:
            pending -= self._work[index]
            choices = (
                self._tables[index].preferred
                if preferred_only
                else range(self.picks[index].option.choice + 1)
            )
            if (found := self._earliest(board, index, choices, pending)) is None:
                break
            board, picks[index] = found
        return board, picks

    def _earliest(
        self, board: Board, index: int, choices: range, pending: float
    ) -> tuple[Board, Pick] | None:
        return next(filter(None, (self._best(board, self._tables[index], c, pending) for c in choices)), None)

    def _best(self, board: Board, table: Options, choice: int, pending: float) -> tuple[Board, Pick] | None:
        loads, world = np.sort(board.loads).tolist(), len(board.loads)
        total = sum(loads) + pending

        def at_best(option: Option) -> float:  # Its score on the idlest ranks, should they have room.
            mean = (total + option.owner * option.span) / world
            slowest = max(loads[-1], loads[option.span - 1] + option.owner, mean)
            return board.everyone + option.everyone + slowest + _TOTAL_WORK * mean

        # Most options that cannot fit are dropped here, before the costlier search for ranks.
        ledger, limits = board.ledger, self.limits
        device_room = limits.device_memory - float(ledger.device.min())
        host_room = limits.host_memory - float(ledger.host.min()) if host_share(self._topology) else np.inf
        options = [
            option
            for option in table.group(choice)
            if option.least_bytes <= device_room * option.span
            and option.least_bytes
            <= host_room * (1 if option.one_host else min(option.span, len(ledger.host)))
        ]
        best, best_score = None, np.inf
        for option in sorted(options, key=at_best):
            if at_best(option) >= best_score * (1 - 1e-9):
                break
            if (pick := self._idlest(board, table, option)) is not None:
                after = board.with_(pick)
                if (score := after.score(pending)) < best_score and self.limits.covers(after.ledger.peak):
                    best, best_score = (after, pick), score
        return best

    def _idlest(self, board: Board, table: Options, option: Option) -> Pick | None:
        """The least loaded ranks that have room for the option's shards."""
        hosts, per_host = self._topology.hosts, self._topology.ranks_per_host
        device, host = (float(sizes.sum()) / option.span for sizes in option.sizes)
        room = table.allowed & (board.ledger.device + device <= self.limits.device_memory)
        loads = np.where(room, board.loads, np.inf).reshape(hosts, per_host)
        order = np.argsort(loads, axis=1, kind="stable") + per_host * np.arange(hosts)[:, None]
        loads = loads.ravel()[order]  # [hosts, ranks of a host], each host's idlest first.
        taken = board.ledger.host[:, None] + host * np.arange(1, per_host + 1)
        loads[taken > self.limits.host_memory + 0.5] = np.inf
        if option.one_host:
            places = int(np.argmin(loads[:, option.span - 1])) * per_host + np.arange(option.span)
        else:
            places = np.argsort(loads, axis=None, kind="stable")[: option.span]
        if loads.flat[places[-1]] == np.inf:
            return None
        return _deal(option, order.flat[places])

    def _total_seconds(self, option: Option) -> float:
        return option.everyone * self._topology.world_size + option.owner * option.span

    def _empty(self) -> Board:
        return Board(np.zeros(self._topology.world_size), 0.0, Ledger(self._topology))


def _deal(option: Option, ranks: Ranks) -> Pick:
    return Pick(option, np.resize(np.sort(ranks), len(option.sizes[0])))
