"""From logs on disk to batches: reading, role inference, fitted transforms and shuffling."""

from forerec.data.batch import Batch
from forerec.data.encoder import Encoder
from forerec.data.files import fingerprint
from forerec.data.options import DataOptions
from forerec.data.prepared import Prepared, prepare
from forerec.data.rows import EncodedRows
from forerec.data.schema import Feature
from forerec.data.stream import BatchStream
from forerec.data.synthetic import synth
from forerec.data.writers import ScoreWriter

__all__ = [
    "Batch",
    "BatchStream",
    "DataOptions",
    "EncodedRows",
    "Encoder",
    "Feature",
    "Prepared",
    "ScoreWriter",
    "fingerprint",
    "prepare",
    "synth",
]
