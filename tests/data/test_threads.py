import numpy as np
import pytest

from forerec.data import DataOptions, parallel, prepare, synth
from forerec.data.readers import reader, text
from forerec.errors import InputError


@pytest.fixture
def log(tmp_path, monkeypatch):
    """Of many chunks, with ragged and wrong rows among them."""
    monkeypatch.setattr(text, "BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(reader, "_MANY_CELLS", 0)
    synth(path := tmp_path / "log.csv", 6000)
    lines = path.read_text().splitlines(keepends=True)
    lines[3000] = "maybe" + lines[3000][1:]
    for place in np.arange(3200, 6000, 300):
        lines[place] = "1,2\n"
    path.write_text("".join(lines))
    return path


def test_the_number_of_threads_changes_no_prepared_byte(log, tmp_path, monkeypatch):
    contents = []
    for threads in (1, 5):
        monkeypatch.setattr(parallel, "thread_count", lambda threads=threads: threads)
        prepared = prepare(log, folder := tmp_path / str(threads), DataOptions(skip_bad_rows=True))
        contents.append({f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()})
    assert contents[0] == contents[1] and prepared.skipped == 11


def test_reading_ahead_does_not_report_a_later_fault_first(log, tmp_path):
    with pytest.raises(InputError, match="line 3001"):
        prepare(log, tmp_path / "rows")
