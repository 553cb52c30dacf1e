"""However a log was saved, it gives the rows of the clean file."""

import bz2
import csv
import gzip
import json
import lzma
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from forerec.data import synth
from forerec.data.readers import text
from tests.data.logs import as_text, everything, make_rows, prepared, save, streamed

ROWS = make_rows()
TEXT = as_text(ROWS)
HEADER, BODY = TEXT.split("\n", 1)


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def parquet(rows, **types):
    table = pa.Table.from_pylist(rows)
    schema = pa.schema([(field.name, types.get(field.name, field.type)) for field in table.schema])
    sink = pa.BufferOutputStream()
    pq.write_table(table.cast(schema), sink, row_group_size=70)
    return sink.getvalue().to_pybytes()


FORMS = {
    "tabs": as_text(ROWS, "\t"),
    "semicolons": as_text(ROWS, ";"),
    "bars": as_text(ROWS, "|"),
    "double colons": as_text(ROWS, "\t").replace("\t", "::"),
    "decimal commas": as_text(ROWS, ";", price=german, views=german, delta=german),
    "thousands and currency": as_text(ROWS, price="${:,}".format, views="{:,}".format),
    "accounting negatives": as_text(ROWS, delta=lambda value: f"({-value})" if value < 0 else value),
    "exponents": as_text(ROWS, price="{:.9e}".format, user_id="{:.1e}".format),
    "all quoted": as_text(ROWS, quoting=csv.QUOTE_ALL),
    "padded values": as_text(ROWS, user_id=" {} ".format, city=" {}".format),
    "float ids": as_text(ROWS, user_id=float),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 without a mark": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "blank lines": "\n" + TEXT.replace("\n", "\n\n \t\n", 5) + "\n\n",
    "title": "Clicks, by day\nexported 2024-01-01\n\n" + TEXT,
    "padded title": "Clicks,,,,,,,\n,,,,,,,\n" + TEXT,
    "no final newline": TEXT.rstrip("\n"),
    "index column": "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(TEXT.splitlines())),
    "trailing separators": TEXT.replace("\n", ",\n"),
    "spaced header": HEADER.replace(",", " , ") + "\n" + BODY,
    "upper-case header": HEADER.upper() + "\n" + BODY,
    "gzip in two members": gzip.compress(TEXT.encode()[:999]) + gzip.compress(TEXT.encode()[999:]),
    "zstd": pa.compress(TEXT.encode(), "zstd", asbytes=True),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "json lines": "".join(json.dumps(row, default=str) + "\n" for row in ROWS),
    "parquet": parquet(ROWS),
    "parquet of other types": parquet(
        ROWS,
        user_id=pa.float32(),
        city=pa.dictionary(pa.int32(), pa.string()),
        price=pa.float32(),
        views=pa.uint64(),
        seen=pa.timestamp("ns", "UTC"),
        tags=pa.large_list(pa.large_string()),
        click=pa.bool_(),
    ),
    "parquet of text": parquet(
        [
            {name: str(value) for name, value in row.items()}
            | {"tags": "|".join(row["tags"]), "click": "yes" if row["click"] else "no"}
            for row in ROWS
        ],
        user_id=pa.large_string(),
        city=pa.binary(),
        tags=pa.dictionary(pa.int32(), pa.string()),
        click=pa.dictionary(pa.int32(), pa.string()),
    ),
    "python lists": as_text(ROWS, tags=repr),
    "labels -1/1": as_text(ROWS, click=lambda value: 2 * value - 1),
    "labels 1.0": as_text(ROWS, click=float),
    "labels True": as_text(ROWS, click=bool),
    "labels yEs": as_text(ROWS, click=lambda value: "yEs" if value else "NO"),
    "iso times": as_text(ROWS, seen="{:%Y-%m-%dT%H:%M:%S.000Z}".format),
    "day first": as_text(ROWS, seen="{:%d/%m/%Y %H:%M}".format),
    "month first": as_text(ROWS, seen="{:%m/%d/%Y %I:%M:%S %p}".format),
    "month names": as_text(ROWS, seen="{:%d %b %Y %H:%M:%S}".format),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_trains_and_predicts_like_the_clean_file(form, clean, clean_path, tmp_path):
    path = save(tmp_path, FORMS[form], "log.dat")
    assert everything(prepared(tmp_path, path)) == everything(clean)
    assert streamed(clean.encoder, path) == streamed(clean.encoder, clean_path)


@pytest.mark.parametrize("form", ["crlf", "cr", "utf-16", "byte-order mark", "json lines", "double colons"])
def test_block_boundaries_change_nothing(form, clean, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 701)
    assert everything(prepared(tmp_path, save(tmp_path, FORMS[form]))) == everything(clean)


def test_a_quoted_field_may_span_lines_and_blocks(clean, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 257)
    path = save(tmp_path, as_text(ROWS, city=lambda city: city + "\n" * 30 + "."))
    assert everything(prepared(tmp_path, path)) == everything(clean)


def test_a_file_with_no_header_is_read_by_position(clean, clean_path, tmp_path):
    path = save(tmp_path, BODY)
    data = prepared(tmp_path, path, label="column8", sparse=["column1"], dense=["column4"])
    assert everything(data) == everything(clean)
    unlabelled = as_text([{k: v for k, v in row.items() if k != "click"} for row in ROWS], header=False)
    expected = streamed(clean.encoder, clean_path, labels=False)
    assert streamed(clean.encoder, save(tmp_path, unlabelled, "new.csv"), labels=False) == expected


def test_files_of_mixed_formats_and_column_orders_join(clean, tmp_path):
    reversed_rows = [dict(reversed(row.items())) for row in ROWS[100:200]]
    save(tmp_path, as_text(ROWS[:100]), "part-2")
    save(tmp_path, as_text(reversed_rows, "\t"), "part-10")
    save(tmp_path, parquet(ROWS[200:]), "part-11")
    assert everything(prepared(tmp_path, tmp_path / "part-*")) == everything(clean)


def test_a_parquet_folder_gives_its_partitions_as_columns(clean, tmp_path):
    rows = sorted(ROWS, key=lambda row: row["user_id"])
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path / "log", ["user_id"], use_threads=False)
    save(tmp_path / "log", "", "_SUCCESS")
    save(tmp_path / "log", "x", ".part-0.crc")
    assert streamed(clean.encoder, tmp_path / "log") == streamed(clean.encoder, save(tmp_path, as_text(rows)))


def test_the_criteo_layout_is_recognised_with_and_without_its_label(tmp_path):
    synth(tmp_path / "day.tsv", 500, criteo=True)
    data = prepared(tmp_path, tmp_path / "day.tsv", buckets=0)
    assert data.encoder.dense_width == 13
    assert [feature.name for feature in data.encoder.features] == [f"C{i}" for i in range(1, 27)]
    lines = (tmp_path / "day.tsv").read_text().splitlines(keepends=True)
    hex_only, empty = "\t" * 13 + "\t".join(["68fd1e64"] * 26) + "\n", "\t" * 38 + "\n"
    test = save(tmp_path, hex_only + "".join(line[2:] for line in lines) + empty, "test.txt")
    rows = streamed(data.encoder, test, labels=False)
    assert len(rows) == 502
    assert rows[1:-1] == streamed(data.encoder, tmp_path / "day.tsv", labels=False)


def test_training_and_scoring_files_do_not_import_pandas(tmp_path):
    paths = [str(save(tmp_path, FORMS[form], form)) for form in ("decimal commas", "parquet", "json lines")]
    script = f"""
import sys
from forerec.data import BatchStream, ScoreWriter, prepare
data = prepare({paths}, {str(tmp_path / "out")!r})
with ScoreWriter({str(tmp_path / "scores.parquet")!r}) as writer:
    for batch in BatchStream(data.encoder, {paths}, 64, labels=True):
        writer.write(batch.labels)
print("pandas" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
