"""An encoder for a model that goes on with new rows. It differs only in ids added to its vocabularies."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from forerec.data.encoding.counts import Counts
from forerec.data.encoding.drift import FEW_ROWS, refuse_other_spelling
from forerec.data.encoding.encoder import Encoder
from forerec.data.encoding.transforms import Transform
from forerec.data.preparing.columns import count_ids
from forerec.data.preparing.past import Past
from forerec.data.preparing.scratch import Scratch
from forerec.data.preparing.spool import Spool
from forerec.data.preparing.workers import Workers
from forerec.errors import InputError
from forerec.manifests import Record

_OLD_RARE = 1 << 22  # Of a feature's rare ids that did not come again, the latest so many are remembered.


def count_columns(spool: Spool, past: Past | None, workers: Workers, scratch: Scratch) -> dict[str, Record]:
    """By column of ids, the `file` and `extent` of its keys and their counts. Only rank 0 needs `past`."""

    def choose() -> list[tuple[str, str]]:
        assert past is not None
        _refuse_empty_columns(encoder := past.encoder, spool)
        pairs = zip(encoder.features, encoder.transforms, strict=True)
        names = [
            f.column for f, transform in pairs if transform.takes_keys and f.column not in encoder.widths
        ]
        return [(name, encoder.inputs[name]) for name in names]

    def count(number: int) -> Record:
        workers.advance(1)
        file, (name, role) = f"column-{number}", columns[number]
        return {
            "file": file,
            "extent": scratch.once(file, lambda w: w.put(count_ids(spool, name, role, None)[:2])),
        }

    columns = workers.ranks.on_first(choose)
    found = workers.map("counting the ids of columns", count, range(len(columns)))
    return {name: each for (name, _), each in zip(columns, found, strict=True)}


def grow(past: Past, spool: Spool, counted: Mapping[str, Record], scratch: Scratch) -> tuple[Encoder, Counts]:
    """Give a row to each id that has now been seen `min_count` times in all, after the rows that exist."""
    encoder, before, counts, features = past.encoder, past.counts, Counts(), []
    for feature, transform in zip(encoder.features, encoder.transforms, strict=True):
        uses = before.uses[feature.name].copy()
        if not transform.takes_keys or feature.column in encoder.widths:
            uses *= 1 + spool.rows / max(uses.sum(), 1)
        else:
            ((keys, seen),) = scratch.get(counted[feature.column]["file"], counted[feature.column]["extent"])
            rows = transform.apply(keys, np.empty_like(keys))
            if transform.kind == "vocabulary":
                refuse_other_spelling(feature.column, transform.data, keys, seen)
                new = np.stack([keys[rows == 0], seen[rows == 0]])
                rare = _merged(before.rare.get(feature.name, new[:, :0]), new)
                earned = rare[1] >= encoder.options.min_count
                counts.rare[feature.name] = rare[:, ~earned][:, -(_OLD_RARE + new.shape[1]) :]
                transform = Transform("vocabulary", np.append(transform.data, rare[0, earned]))
                uses = np.append(uses, np.zeros(np.count_nonzero(earned), np.float32))
                rows = transform.apply(keys, rows)
            np.add.at(uses, rows % len(uses), seen)
        counts.uses[feature.name] = uses
        features.append((replace(feature, rows=transform.rows), transform))
    return encoder.with_features(features), counts


def _merged(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Merge two arrays of [keys, counts], adding the counts. Keys that are only in `old` come first."""
    _, again, places = np.intersect1d(old[0], new[0], assume_unique=True, return_indices=True)
    new[1, places] += old[1, again]
    return np.hstack([np.delete(old, again, 1), new])


def _refuse_empty_columns(encoder: Encoder, spool: Spool) -> None:
    for column in encoder.columns:
        if (column.known or 0) < 0.8 or spool.rows < FEW_ROWS:
            continue
        if column.role in ("sparse", "list"):
            filled = (len(values.bags().values) for values in spool.column(column.name))
        else:
            chunks = spool.column(column.name)
            filled = (int(np.isfinite(values.numbers).any()) for values in chunks)
        if not any(filled):
            raise InputError(
                f"column {column.name!r} is empty in all the new rows, and the run had it in "
                f"{column.known:.0%} of its rows. Mend the data, or train anew without --from."
            )
