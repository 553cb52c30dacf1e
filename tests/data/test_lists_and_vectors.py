"""Cells that hold several values are taken apart, and names and numbers are not."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from forerec.data import Encoder
from forerec.data.readers import text
from forerec.errors import InputError
from tests.data.logs import as_text, contents, everything, prepared, save, streamed

draw = random.Random(0)
NUMBERS = [[str(n) for n in draw.sample(range(10, 60), draw.choice([1, 2, 2, 2, 2, 3]))] for _ in range(300)]
WORDS = [
    draw.sample(["red", "green", "blue", "pink", "grey", "teal"], draw.randint(1, 3)) for _ in range(300)
]
VECTORS = np.random.default_rng(0).normal(5, [1, 10, 0.1], (300, 3)).astype(np.float32)
JOINS = [sep.join for sep in (",", ", ", " ", "^", ";", "\x02")]
JOINS += [lambda ids: "{" + ",".join(ids) + "}", lambda ids: "[" + " ".join(ids) + "]"]


def log(folder, cells, name="x"):
    return save(folder, as_text([{name: cell, "y": row % 2} for row, cell in enumerate(cells)]))


@pytest.mark.parametrize("join", JOINS, ids=lambda join: join(["a", "b"]))
@pytest.mark.parametrize("lists", [NUMBERS, WORDS], ids=["numbers", "words"])
def test_any_separator_gives_the_rows_of_bars(lists, join, tmp_path):
    bars = prepared(tmp_path, log(tmp_path, map("|".join, lists)))
    expected = streamed(bars.encoder, tmp_path / "log.csv", labels=False)
    other = prepared(tmp_path, log(tmp_path, map(join, lists)))
    assert everything(other) == everything(bars)
    for cells in (lists, [join(ids) for ids in lists], ["|".join(ids) for ids in lists]):
        assert contents([other.encoder.encode({"x": cells})]) == expected
    if join(["a"]) == "a":
        assert streamed(bars.encoder, tmp_path / "log.csv", labels=False) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["New York", "York", "Los Angeles", "San Jose", "San Diego", "Boston", "New Delhi"],
        ["Troy, NY", "Albany, NY", "Austin, TX", "Reno, NV"],
        [f"{first} {last}" for first in ("Ann", "Bo", "Cy", "Lee") for last in ("Lee", "Kim", "Ray", "Fox")],
        ["iPhone 12", "iPhone 12 Pro", "Pixel 7", "Pixel 7 Pro", "Galaxy S21"],
    ],
)
def test_names_stay_whole(names, tmp_path):
    (feature,) = prepared(tmp_path, log(tmp_path, names * 30)).encoder.features
    assert (feature.is_list, feature.rows) == (False, len(names) + 1)


@pytest.mark.parametrize(("ids", "lengths"), [(range(100, 300), [1, 2, 3, 4]), (range(1, 3000), [3])])
@pytest.mark.parametrize("separator", ", ")
def test_lists_that_look_like_thousands_or_seldom_repeat_are_lists(ids, lengths, separator, tmp_path):
    draw = random.Random(1)
    lists = [[str(each) for each in draw.sample(ids, draw.choice(lengths))] for _ in range(600)]
    bars = everything(prepared(tmp_path, log(tmp_path, map("|".join, lists))))
    assert everything(prepared(tmp_path, log(tmp_path, map(separator.join, lists)))) == bars


def test_lists_and_vectors_that_begin_far_down_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 4000)
    above = [["red"], [], ["blue"]] * 1200
    bars = everything(prepared(tmp_path, log(tmp_path, map("|".join, above + WORDS))))
    assert everything(prepared(tmp_path, log(tmp_path, map(";".join, above + WORDS)))) == bars
    lists = [["red", "blue"], *above, *WORDS]
    bars = everything(prepared(tmp_path, log(tmp_path, map("|".join, lists))))
    with pytest.raises(InputError, match=r"and few above\. Pass --list x"):
        prepared(tmp_path, path := log(tmp_path, map(";".join, lists)))
    assert everything(prepared(tmp_path, path, list=["x"])) == bars
    with pytest.raises(InputError, match="holds vectors from about here on"):
        prepared(tmp_path, log(tmp_path, [""] * 4000 + VECTORS.tolist()))


def test_a_separator_that_ids_held_in_training_splits_nothing(tmp_path):
    encoder = prepared(tmp_path, log(tmp_path, ["a, b|c", "c", "a, b"] * 30)).encoder
    assert encoder.encode({"x": ["a, b", "c^c"]}).sparse.lengths().tolist() == [1, 2]


def test_pairs_that_fit_lists_and_decimal_commas_need_a_flag(tmp_path):
    pairs = [ids[:2] for ids in NUMBERS]
    lists = everything(prepared(tmp_path, log(tmp_path, map("|".join, pairs))))
    numbers = everything(prepared(tmp_path, log(tmp_path, map(".".join, pairs))))
    path = log(tmp_path, map(",".join, pairs))
    with pytest.raises(InputError, match="--list x or --dense x"):
        prepared(tmp_path, path)
    assert everything(prepared(tmp_path, path, list=["x"])) == lists
    assert everything(prepared(tmp_path, path, dense=["x"])) == numbers


def test_a_declared_list_may_have_a_rare_separator(tmp_path):
    bars = everything(prepared(tmp_path, log(tmp_path, map("|".join, WORDS))))
    assert everything(prepared(tmp_path, log(tmp_path, map("/".join, WORDS)), list=["x"])) == bars
    assert everything(prepared(tmp_path, log(tmp_path, map(" ".join, WORDS), "x:token_seq"))) == bars


def test_a_vector_is_standardised_alike_from_every_source(tmp_path):
    vectors, labels = [*VECTORS.tolist(), None], [row % 2 for row in range(301)]
    pq.write_table(pa.table({"x": pa.array(vectors, pa.list_(pa.float32())), "y": labels}), tmp_path / "log")
    data = prepared(tmp_path, tmp_path / "log", valid_fraction=0)
    data.encoder.save(tmp_path / "encoder")
    for rows in (vectors[:-1], VECTORS, torch.from_numpy(VECTORS)):
        dense = Encoder.load(tmp_path / "encoder").encode({"x": rows}).dense
        np.testing.assert_allclose(dense, (VECTORS - VECTORS.mean(0)) / VECTORS.std(0), atol=1e-4)
    assert data.encoder.encode({"x": [None, []]}).dense.tolist() == [[0, 0, 0]] * 2
    texts = ["".join(json.dumps({"x": x, "y": y}) + "\n" for x, y in zip(vectors, labels, strict=True))]
    for spell in (str, *(lambda x, sep=sep: sep.join(map(str, x)) for sep in ", |")):
        texts.append(log(tmp_path, [spell(x) if x else "" for x in vectors]).read_text())
    for content in texts:
        assert everything(prepared(tmp_path, save(tmp_path, content), valid_fraction=0)) == everything(data)
    with pytest.raises(InputError, match=r"row 1: .* a vector of 3 numbers"):
        data.encoder.encode({"x": [[1, 2, 3], [1, 2]]})


def test_integers_are_a_vector_only_when_declared(tmp_path):
    path = log(tmp_path, [str([row % 7, row % 5]) for row in range(99)])
    assert prepared(tmp_path, path).encoder.inputs == {"x": "list"}
    assert prepared(tmp_path, path, vector=["x"]).encoder.widths == {"x": 2}
    with pytest.raises(InputError, match="no vector"):
        prepared(tmp_path, log(tmp_path, ["a", "b"] * 9), vector=["x"])


@pytest.mark.parametrize("kind", [pa.binary(), pa.binary(4)])
def test_binary_ids_stay_whole(kind, tmp_path):
    ids = [b"\xff|\x01a", b"\x00\x00\x00\x07", b"\x00\x00\x07\x00", b"a|bc", b"\x00\x00\x00\x00"]
    pq.write_table(pa.table({"x": pa.array(ids * 20, kind), "y": [0, 1] * 50}), tmp_path / "log")
    encoder = prepared(tmp_path, tmp_path / "log", valid_fraction=0).encoder
    assert encoder.encode({"x": ids}).sparse.values().tolist() == [1, 2, 3, 4, 5]
