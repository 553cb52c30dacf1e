"""A causal sequence model over jagged histories, whose item rows are both its inputs and its outputs."""

import functools
import math

import torch
from torch import Tensor, nn

from forerec.errors import InputError
from forerec.models.softmax import sampled_softmax
from forerec.planner import checks
from forerec.sparse import KeyedJaggedTensor
from forerec.tables import EmbeddingCollection
from forerec.tasks import Draws

_DISTANCES = 256  # Events further back share the last weight.
_MASKS = 4093  # A prime.


@functools.cache
def _masks(width: int, rate: float, device: torch.device) -> Tensor:
    """Taking rows of these is far quicker on a CPU than drawing a number for each value."""
    draws = torch.rand(_MASKS, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return ((draws >= rate) / (1 - rate)).to(device)


class _Grid:
    """The places of jagged histories in a grid of [histories, the longest], which only attention needs."""

    def __init__(self, lengths: Tensor, count: int) -> None:
        self.shape = len(lengths), int(lengths.max()) if count else 1
        self.owners = torch.repeat_interleave(lengths, output_size=count)
        self.ends = lengths.cumsum(0)
        self.positions = torch.arange(count, device=lengths.device) - (self.ends - lengths)[self.owners]
        self._cells = None if count == math.prod(self.shape) else self.owners * self.shape[1] + self.positions

    def spread(self, values: Tensor) -> Tensor:
        if self._cells is not None:
            values = values.new_zeros(math.prod(self.shape), values.shape[1]).index_copy_(
                0, self._cells, values
            )
        return values.unflatten(0, self.shape)

    def gather(self, grid: Tensor) -> Tensor:
        values = grid.flatten(0, 1)
        return values if self._cells is None else values.index_select(0, self._cells)


class _Attention(nn.Module):
    """Causal attention in which each head learns a weight for every distance back."""

    def __init__(self, width: int, heads: int, device: torch.device) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, device=device)
        self.inputs = nn.Linear(width, 3 * width, device=device)
        self.output = nn.Linear(width, width, device=device)
        self.distances = nn.Parameter(torch.empty(heads, _DISTANCES, device=device))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The first head starts on the last few events, and the last one on the whole history."""
        falls = torch.linspace(1.5, 0.5, len(self.distances), device="cpu")[:, None]
        self.distances.copy_(-falls * torch.arange(1, _DISTANCES + 1, device="cpu").log())

    def forward(self, values: Tensor, grid: _Grid) -> Tensor:
        heads, steps = len(self.distances), torch.arange(grid.shape[1], device=values.device)
        parts = grid.spread(self.inputs(self.norm(values))).unflatten(2, (3, heads, -1))
        queries, keys, contents = parts.permute(2, 0, 3, 1, 4).contiguous()  # [histories, heads, steps, part]
        back = steps[:, None] - steps
        bias = self.distances.index_select(1, back.clamp(0, _DISTANCES - 1).flatten()).unflatten(
            1, back.shape
        )
        logits = torch.add(
            bias.masked_fill(back < 0, -math.inf), queries @ keys.mT, alpha=keys.shape[3] ** -0.5
        )
        return self.output(grid.gather((logits.softmax(3) @ contents).transpose(1, 2).flatten(2)))


class SASRec(nn.Module):
    """Self-attention over a history's items (Kang and McAuley, 2018), with weights by distance.

    An item's score is the dot product of its row with a history's vector, so `forerec.top_k` finds the best.

    Args:
        tables: One table with one feature, whose bags are histories, oldest first.
        layers: Blocks of attention and a feed-forward layer.
        heads: Of attention. They must divide the table's width.

    Attributes:
        dropout: The share of values that training zeroes, in the rows and in each block's outputs.
    """

    def __init__(self, tables: EmbeddingCollection, layers: int = 1, heads: int = 2) -> None:
        super().__init__()
        width, device = tables.embedding_dim(), tables.device
        if width % checks.integer("heads", heads, 1):
            raise InputError(f"the {heads} heads must divide the width of the table, which is {width}")
        self.tables, self.dropout = tables, 0.0
        self.first_norm = nn.LayerNorm(width, device=device)
        self.attention = nn.ModuleList(
            _Attention(width, heads, device) for _ in range(checks.integer("layers", layers, 1))
        )
        self.feed_forward = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width, device=device),
                nn.Linear(width, 2 * width, device=device),
                nn.SiLU(),
                nn.Linear(2 * width, width, device=device),
            )
            for _ in range(layers)
        )
        self.last_norm = nn.LayerNorm(width, device=device)

    def forward(self, dense: Tensor, histories: KeyedJaggedTensor, draws: Draws | None = None) -> Tensor:
        """Each history's vector, [histories, width], which is zero for an empty one.

        With `draws`, it gives the loss of each event but a history's first, [targets]. The last bag then
        holds the negatives, ascending and each once. There are no `dense` inputs.
        """
        (found,) = self.tables(histories).values()
        rows, lengths = found.values(), found.lengths().long()
        if draws is not None:
            return self._losses(histories.values().to(rows.device), rows, lengths[:-1], draws)
        if not len(rows):
            return rows.new_zeros(len(lengths), rows.shape[1])
        grid = _Grid(lengths, len(rows))
        return self._states(rows, grid, None, (grid.ends - 1).clamp(min=0)) * (lengths > 0)[:, None]

    def _losses(self, ids: Tensor, rows: Tensor, lengths: Tensor, draws: Draws) -> Tensor:
        sizes = [len(ids) - len(draws.offsets), len(draws.offsets)]
        (ids, drawn), (rows, negatives) = ids.split(sizes), rows.split(sizes)
        grid = _Grid(lengths - 1, len(draws.noise))
        inputs = torch.arange(len(draws.noise), device=ids.device) + grid.owners
        states = self._states(rows.index_select(0, inputs), grid, draws.noise)
        places = torch.searchsorted(drawn, ids).clamp_(max=len(drawn) - 1)
        barred = torch.where(drawn[places] == ids, -math.inf, 0.0)
        if draws.repeats:
            offsets = draws.offsets.repeat(len(inputs), 1)
            offsets.scatter_add_(1, places[inputs + 1, None], barred[inputs + 1, None])
        else:
            owners = torch.repeat_interleave(lengths, output_size=len(ids))
            offsets = draws.offsets.repeat(len(lengths), 1).index_put_((owners, places), barred, True)
            offsets = offsets.index_select(0, grid.owners)
        return sampled_softmax(states, rows.index_select(0, inputs + 1), negatives, offsets)

    def _states(self, rows: Tensor, grid: _Grid, noise: Tensor | None, only: Tensor | None = None) -> Tensor:
        """What each position knows of its history so far, or `only` these positions."""

        def dropped(values: Tensor, site: int) -> Tensor:
            if noise is None or not self.dropout:
                return values
            masks = _masks(values.shape[1], self.dropout, values.device)
            return values * masks.index_select(0, (noise + site * (noise // _MASKS)) % _MASKS)

        values = dropped(self.first_norm(rows), 0)
        for layer, (attention, feed_forward) in enumerate(
            zip(self.attention, self.feed_forward, strict=True)
        ):
            values = values + dropped(attention(values, grid), 2 * layer + 1)
            if only is not None and layer == len(self.attention) - 1:
                values = values.index_select(0, only)
            values = values + dropped(feed_forward(values), 2 * layer + 2)
        return self.last_norm(values)
