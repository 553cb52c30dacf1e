"""Choosing an option and ranks for every table, so that the slowest rank ends its step soonest."""

import itertools
from collections.abc import Sequence

from forerec.planner.board import Board, Pick
from forerec.planner.memory import Limits
from forerec.planner.options import Option, Options
from forerec.planner.topology import Topology

_ROUNDS = 3
_PAIRED_TABLES = 8  # The heaviest tables are also moved two at a time.


class Search:
    """A start that fits (`fastest`, or `smallest` and `rebalance`), then `improve`."""

    def __init__(self, topology: Topology, tables: Sequence[Options], limits: Limits) -> None:
        self._topology, self._tables, self.limits = topology, tables, limits
        cheapest = [min(table.group(0), key=self._total_seconds) for table in tables]
        self._work = [option.owner * option.span for option in cheapest]
        self._heaviest = sorted(range(len(tables)), key=lambda index: -self._work[index])
        self.board = Board.empty(self._topology)
        self.picks: dict[int, Pick] = {}

    @property
    def fits(self) -> bool:
        return len(self.picks) == len(self._tables) and self.limits.covers(self.board.ledger.peak)

    def fastest(self) -> None:
        """Heaviest table first, each where it lengthens the step least. Stops at one that does not fit."""
        self.board, self.picks = self._insert(
            Board.empty(self._topology), self._heaviest, preferred_only=True
        )

    def smallest(self, *, preferred: bool) -> None:
        """Each table where it leaves the fullest budget least full, whatever the limits.

        Tables go on their preferred tier, or else on their last with the least cache.
        """
        self.board, self.picks = Board.empty(self._topology), {}
        groups = [table.group(0 if preferred else table.last_choice) for table in self._tables]

        def urgency(index: int) -> tuple[int, float]:  # Tables that cannot be spread, large ones first.
            widest = max(groups[index], key=lambda option: option.span)
            return widest.span, -sum(float(sizes[0]) for sizes in widest.sizes)

        for index in sorted(range(len(groups)), key=urgency):
            self.picks[index] = self.board.emptiest(self._tables[index], groups[index])
            self.board = self.board.with_(self.picks[index])

    def rebalance(self) -> None:
        """`fastest` from a start that fits. Tables not yet moved keep their memory, so none is left out."""
        board, pending = Board.empty(self._topology)._replace(ledger=self.board.ledger), sum(self._work)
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
            choices = range(1 if preferred_only else self.picks[index].option.choice + 1)
            if (found := self._earliest(board, index, choices, pending)) is None:
                break
            board, picks[index] = found
        return board, picks

    def _earliest(
        self, board: Board, index: int, choices: range, pending: float
    ) -> tuple[Board, Pick] | None:
        return next(
            filter(None, (board.soonest(self._tables[index], c, self.limits, pending) for c in choices)), None
        )

    def _total_seconds(self, option: Option) -> float:
        return option.everyone * self._topology.world_size + option.owner * option.span
