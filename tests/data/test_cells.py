"""Cells are parsed as Python parses them, and one id has one key."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerec.data.readers.cells import read_cells
from forerec.data.readers.parsing import MISSING, TEXT, TIME

quick = settings(max_examples=60, deadline=None, derandomize=True)


def keys(values, kind=None):
    return read_cells(pa.array(values, kind)).keys.tolist()


@quick
@given(st.integers(-(2**63) + 1, 2**63 - 1))
def test_an_integer_has_one_key_in_every_form(number):
    found = keys([str(number), f"{number}.0", f" {number}.000 "]) + keys([number]) + keys([Decimal(number)])
    if abs(number) < 2**53:
        found += keys([float(number)])
    assert set(found) == {number}


@quick
@given(st.integers(2**63, 2**64 - 2))
def test_an_id_past_64_bits_keeps_every_digit(number):
    assert keys([number], pa.uint64()) * 2 == keys([str(number), f"{number}.0"])
    assert len(set(keys([str(number), str(number + 1), str(number + 2**64), f"-{number}"]))) == 4


def test_ids_that_only_look_alike_stay_apart():
    ids = ["7", "07", "007", "-7", "7.5", "7e0", "0e123456", "0e654321", "1e2", "100", "a", "A", "ab", "ba"]
    assert len(set(keys(ids))) == len(ids)


def test_an_id_is_its_text():
    ids = ["", "NA", "na", "None", "null", "?", "inf", "4.1", "4.10", "04.1", "+4.1", "0.5", ".5"]
    ids += ["1700000000.000101", "1700000000.000102", "1700000000.123456781", "1700000000.123456782"]
    ids += ["2024-01-05", "2024.1.5", "2024.01.05", "2024-01-05 00:00:00.001", "1704412800"]
    assert len(set(keys(ids))) == len(ids)
    assert keys(["", " ", None]) == keys([np.nan, None, np.inf])


@quick
@given(st.lists(st.floats(-1e15, 1e15).filter(lambda x: abs(x) > 1e-30), min_size=1, unique=True))
def test_each_double_has_a_key_of_its_own_and_so_has_its_text(numbers):
    assert keys(numbers) == keys([f" {number!r}" for number in numbers])
    assert len(set(keys(numbers))) == len(numbers)


@quick
@given(st.datetimes(datetime(1950, 1, 1), datetime(2090, 1, 1)))
def test_a_time_has_one_key_as_text_and_as_a_timestamp(moment):
    assert keys([moment, moment]) == keys([str(moment), moment.isoformat()])
    assert keys([moment.date()]) == keys([str(moment.date())])


def test_many_short_ids_get_distinct_keys():
    ids = [f"{number:x}" for number in range(300_000)]
    assert len(set(keys(ids))) == len(ids)


@quick
@given(
    st.floats(-1e30, 1e30).filter(lambda x: abs(x) > 1e-30), st.sampled_from(["{!r}", "{:.3f}", "{:.12E}"])
)
def test_numbers_equal_pythons(number, form):
    text = form.format(number)
    assert read_cells(pa.array([text])).numbers[0] == pytest.approx(float(text), rel=1e-14, abs=0)


@quick
@given(st.datetimes(datetime(1900, 1, 2), datetime(2200, 1, 1)), st.integers(-12 * 60, 14 * 60))
def test_times_equal_pythons(moment, minutes):
    zoned = moment.replace(tzinfo=timezone(timedelta(minutes=minutes)))
    cells = read_cells(pa.array([zoned.isoformat(), f"{zoned:%Y/%m/%d %H:%M:%S.%f %z}", f"{moment} UTC"]))
    expected = [zoned.timestamp(), zoned.timestamp(), moment.replace(tzinfo=UTC).timestamp()]
    assert (cells.kinds == TIME).all()
    np.testing.assert_allclose(cells.numbers, expected, rtol=0, atol=1e-5)


def test_the_usual_spellings_of_nothing_are_missing():
    texts = ["", " ", None, "NA", "n/a", "NULL", "None", "NaN", "-nan", "inf", "-Infinity", "\\N", "?"]
    for array in (pa.array(texts), pa.array([None, np.nan, -np.inf]), pa.array([None, 1])[:1], pa.nulls(2)):
        cells = read_cells(array)
        assert (cells.kinds == MISSING).all()
        assert np.isnan(cells.numbers).all()


def test_near_misses_are_text():
    texts = ["1.2.3", "1-2", "1e", "e1", "1,5", "--1", "+", "12 34", "2024-13-01", "2024-01-01x", "nano"]
    assert read_cells(pa.array(texts)).kinds.tolist() == [TEXT] * len(texts)


def test_a_sliced_list_column_drops_missing_items():
    cells = read_cells(pa.array([[9], [1, None, 2], None, [], [3]])[1:])
    assert (cells.keys.tolist(), cells.offsets.tolist()) == ([1, 2, 3], [0, 2, 2, 2, 3])


@pytest.mark.parametrize(
    ("cell", "shift_keeps_sign"), [("i8x", False), ("New York", False), ("0012345", True)]
)
def test_a_key_is_what_python_integers_give_whatever_numba_compiles(cell, shift_keeps_sign):
    key = 1
    for byte in cell.encode():
        key = (key ^ byte) * 0x2545F4914F6CDD1D % 2**64
        key ^= (key - (key >> 63 << 64) * shift_keeps_sign) >> 29
    assert read_cells(pa.array([cell])).keys.tolist() == [(key + 2**63) % 2**64 - 2**63]
