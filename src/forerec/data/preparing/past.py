"""What a run hands on to one that goes on from it, and the rehearsal of old rows among the new.

A small log is best passed over several times, which a chain of daily runs would never do. So a run keeps a
bounded, even sample of all its chain's rows, and the next one mixes a few of them in for each new row.
"""

from dataclasses import dataclass

from forerec.data.batches.rows import EncodedRows
from forerec.data.encoding.counts import Counts
from forerec.data.encoding.encoder import Encoder

KEPT = "kept"  # The folder of that sample.


@dataclass(frozen=True)
class Past:
    encoder: Encoder
    counts: Counts
    rows: int  # Of the whole chain.
    kept: EncodedRows | None
    digest: str  # This digest identifies the earlier run.
