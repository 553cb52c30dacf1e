"""Batches straight from files, in input order, for evaluation and prediction."""

from collections import deque
from collections.abc import Iterator, Sequence

import pyarrow as pa

from forerec.data.encoding.batch import Batch, Block, Slicing
from forerec.data.encoding.encoder import Encoder
from forerec.data.names import fold
from forerec.data.options import STRICT, ReadOptions
from forerec.data.readers.files import Paths, list_files, open_source
from forerec.data.readers.reader import Reader
from forerec.data.readers.tally import Tally


class BatchStream:
    """This rank's slice of each global batch. Making it checks the files and their columns.

    Without `labels` the labels and weights are not read, and may be absent. With them, `weighted` says
    whether the files have the weights. `tally` accounts for the rows of a pass, and `drift` tells which
    columns the model no longer knows. `take` gives the columns `carried` as they were written.
    """

    def __init__(
        self,
        encoder: Encoder,
        paths: Paths,
        batch_size: int,
        *,
        labels: bool,
        rank: int = 0,
        world_size: int = 1,
        reading: ReadOptions = STRICT,
        carried: Sequence[str] = (),
    ) -> None:
        self._encoder, self._slicing = encoder, Slicing(batch_size, rank, world_size)
        self.tally, self.drift = (
            Tally(reading.skip_bad_rows, locate=not labels and rank == 0),
            encoder.drift(),
        )
        order = [column.name for column in encoder.columns]
        files = list_files(paths)
        self.weighted = False
        if labels and files and encoder.weight is not None:
            first = open_source(files[0].path, {fold(name) for name in order}, reading.encoding)
            own = {fold(name) for name in (*first.names, *files[0].partition)}
            self.weighted = not first.has_names or fold(encoder.weight) in own
        parser = encoder.parser(self.tally, labels, self.weighted)
        self._reader = Reader(files, parser, order, encoder.moments, reading.encoding, carried=carried)
        self._carried = list(carried)
        self._waiting: deque[pa.RecordBatch] = deque()
        self.rows = 0  # So far in this pass, over all ranks.

    @property
    def skipped(self) -> int:
        return self.tally.skipped

    def _blocks(self) -> Iterator[Block]:
        for parsed in self._reader:
            block = self._encoder.transform(parsed.cells, parsed.truth)
            self.drift.add(parsed.cells, block)
            if self._carried:
                self._waiting.append(
                    pa.record_batch({name: parsed.chunk.columns[name] for name in self._carried})
                )
            yield block

    def take(self, rows: int) -> list[pa.RecordBatch]:
        """The carried columns of the next rows, of all ranks. Their batches must have been given already."""
        parts = []
        while rows and self._carried:
            first = self._waiting.popleft()
            if len(first) > rows:
                self._waiting.appendleft(first[rows:])
            parts.append(first[:rows])
            rows -= len(parts[-1])
        return parts

    def __iter__(self) -> Iterator[Batch]:
        self.rows, self.drift = 0, self._encoder.drift()
        self.tally.reset()
        for batch in self._slicing.batches(self._blocks(), self._encoder.keys):
            self.rows += batch.total
            yield batch
