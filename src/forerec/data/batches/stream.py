"""Batches straight from files, in input order, for evaluation and prediction."""

from collections.abc import Iterator

from forerec.data.batches.batch import Batch, Block, Slicing
from forerec.data.encoding.encoder import Encoder
from forerec.data.readers.files import Paths, list_files
from forerec.data.readers.reader import Reader
from forerec.data.readers.tally import Tally
from forerec.data.readers.text import check_encoding


class BatchStream:
    """This rank's slice of each global batch. Making it checks the files and their columns.

    Without `labels` the label column is not read, and may be absent. `tally` accounts for the rows of a pass,
    and `drift` tells which columns the model no longer knows.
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
        skip_bad_rows: bool = False,
        encoding: str | None = None,
    ) -> None:
        check_encoding(encoding)
        self._encoder, self._slicing = encoder, Slicing(batch_size, rank, world_size)
        self.tally, self.drift = Tally(skip_bad_rows, locate=not labels and rank == 0), encoder.drift()
        order = [column.name for column in encoder.columns]
        parser = encoder.parser(self.tally, labels)
        self._reader = Reader(list_files(paths), parser, order, encoder.label, encoding)
        self.rows = 0  # So far in this pass, over all ranks.

    @property
    def skipped(self) -> int:
        return self.tally.skipped

    def _blocks(self) -> Iterator[Block]:
        for parsed in self._reader:
            block = self._encoder.transform(parsed.cells, parsed.labels)
            self.drift.add(parsed.cells, block)
            yield block

    def __iter__(self) -> Iterator[Batch]:
        self.rows, self.drift = 0, self._encoder.drift()
        self.tally.reset()
        for batch in self._slicing.batches(self._blocks(), self._encoder.keys):
            self.rows += batch.total
            yield batch
