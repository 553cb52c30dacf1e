"""The same values of any Arrow type give the same rows from CSV, Parquet, a frame and a request."""

import random
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from forerec.errors import InputError
from tests.data.logs import as_text, contents, everything, prepared, save, streamed


def integer(kind):
    limits = np.iinfo(kind.to_pandas_dtype())
    return lambda draw: draw.randint(int(limits.min) + 1, int(limits.max))


def word(draw):
    return "".join(draw.choices("abcé東\"'", k=draw.randint(1, 6)))


def moment(draw):
    return datetime(2001, 1, 1) + timedelta(seconds=draw.randrange(10**9))


def words(draw):
    return draw.choices("abcdefg", k=2)


def decimal(draw):
    return Decimal(draw.randrange(-(10**6), 10**6)).scaleb(-2)


INTEGERS = [getattr(pa, f"{sign}int{bits}")() for sign in ("", "u") for bits in (8, 16, 32, 64)]
LISTS = (pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda item: pa.list_(item, 2))
# Each type, with a function that draws one of its values.
TYPES = {
    **{kind: integer(kind) for kind in INTEGERS},
    pa.bool_(): lambda draw: draw.random() < 0.5,
    pa.float16(): lambda draw: draw.randrange(999) / 10,
    pa.float32(): lambda draw: draw.randrange(-99999, 99999) / 100,
    pa.float64(): lambda draw: draw.gauss(0, 1e3),
    **dict.fromkeys(
        [pa.decimal32(9, 2), pa.decimal64(12, 2), pa.decimal128(20, 2), pa.decimal256(40, 2)], decimal
    ),
    **dict.fromkeys(
        [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())], word
    ),
    pa.run_end_encoded(pa.int32(), pa.string()): word,
    **dict.fromkeys(
        [pa.binary(), pa.large_binary(), pa.binary_view()], lambda draw: b"\xff" + draw.randbytes(8)
    ),
    pa.binary(9): lambda draw: b"\xff" + draw.randbytes(8),
    pa.uuid(): lambda draw: uuid.UUID(bytes=draw.randbytes(16)),
    **dict.fromkeys(
        [pa.date32(), pa.date64()], lambda draw: date(2001, 1, 1) + timedelta(draw.randrange(9999))
    ),
    **dict.fromkeys(
        [pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")],
        lambda draw: time(*draw.sample(range(24), 3)),
    ),
    **dict.fromkeys([pa.timestamp("s"), pa.timestamp("ms")], moment),
    pa.timestamp("us"): lambda draw: moment(draw).replace(microsecond=draw.randrange(10**6)),
    pa.timestamp("ns", "Asia/Tokyo"): lambda draw: moment(draw).replace(tzinfo=UTC),
    pa.duration("ms"): lambda draw: draw.randrange(10**6),
    **{make(pa.string()): words for make in LISTS},
    pa.list_(pa.int64()): lambda draw: draw.sample(range(30), draw.randint(1, 4)),
    pa.list_(pa.float32(), 3): lambda draw: [draw.randrange(-999, 999) / 100 for _ in range(3)],
    pa.struct({"part": pa.string()}): lambda draw: {"part": word(draw)},
}


def as_array(values, kind):
    if pa.types.is_run_end_encoded(kind):
        return pc.run_end_encode(pa.array(values))
    if kind == pa.uuid():
        return pa.array([value and value.bytes for value in values], pa.binary(16)).cast(kind)
    return pa.array(values).cast(kind) if kind == pa.float16() else pa.array(values, kind)


def written(value):
    """As Python's own programs write a value into a CSV file or a request."""
    if isinstance(value, dict):
        return value["part"]
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else value.hex() if isinstance(value, bytes) else str(value)


@pytest.mark.parametrize("as_ids", [True, False], ids=["ids", "inferred"])
@pytest.mark.parametrize("kind", TYPES, ids=str)
def test_the_source_changes_nothing(kind, as_ids, tmp_path):
    draw = random.Random(f"{kind} {as_ids}")
    pool = [TYPES[kind](draw) for _ in range(30)] + [None] * (not pa.types.is_fixed_size_list(kind))
    values, labels = draw.choices(pool, k=120), [row % 2 for row in range(120)]
    if kind == pa.float16() and not as_ids:  # As a number it has the value that is stored, not that typed.
        values = as_array(values, kind).cast(pa.float64()).to_pylist()
    name = "x.part" if pa.types.is_struct(kind) else "x"
    options = {"sparse": [name] * as_ids, "valid_fraction": 0, "min_count": 1}
    texts = [written(value) for value in values]
    path = save(tmp_path, as_text([{name: text, "y": y} for text, y in zip(texts, labels, strict=True)]))
    data = prepared(tmp_path, path, **options)
    expected = streamed(data.encoder, path, labels=False)
    assert len(set(expected)) == len(set(texts)) or not as_ids

    table = pa.table({"x": as_array(values, kind), "y": labels})
    requests = [table, {name: texts}, {name: [text.encode() for text in texts]}]
    if not pa.types.is_run_end_encoded(kind):  # Parquet and pandas have no such type.
        try:
            pq.write_table(table, tmp_path / "log.parquet")
        except pa.ArrowNotImplementedError:
            pytest.skip("this release of Arrow cannot write the type as Parquet")
        assert streamed(data.encoder, tmp_path / "log.parquet", labels=False) == expected
        assert everything(prepared(tmp_path, tmp_path / "log.parquet", **options)) == everything(data)
        requests.append(table.to_pandas(integer_object_nulls=True))
    for request in requests:
        assert contents([data.encoder.encode(request)]) == expected


@pytest.mark.parametrize(
    "array",
    [
        pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        pa.array([[[1]]]),
        pa.array([(1, 2, 3)], pa.month_day_nano_interval()),
        pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])]),
    ],
    ids=lambda array: str(array.type),
)
def test_a_type_that_is_no_feature_is_named(array, tmp_path):
    encoder = prepared(tmp_path, save(tmp_path, "x,y\n" + "a,0\nb,1\n" * 9)).encoder
    with pytest.raises(InputError, match="column 'x' has the type"):
        encoder.encode(pa.table({"x": array}))
    assert encoder.encode(pa.table({"x": pa.nulls(2)})).sparse.values().tolist() == [0, 0]
