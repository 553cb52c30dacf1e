import json

import pytest

from forerec import InputError, StorageError
from forerec.manifests import Format, Manifest, unseal


class Table(Manifest):
    rows: int


class Model(Manifest):
    tables: dict[str, Table]


def rename(content):
    content["rows"] = content.pop("size")


def nest(content):
    content["tables"] = {"only": {"rows": content.pop("rows")}}


PLAIN = Format(Model, "Write it again", migrations=[rename, nest], error=InputError)
SEALED = Format(Model, "Write it again", "model", content=unseal)
WANTED = Model(tables={"only": Table(rows=3)})


@pytest.mark.parametrize(
    "stored",
    [{"version": 1, "size": 3}, {"version": 2, "rows": 3}, {"version": 3, "tables": {"only": {"rows": 3}}}],
)
def test_every_version_migrates_to_the_newest(stored):
    assert PLAIN.parse(json.dumps(stored), "m.json") == WANTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 4}', "has format version 4, .* up to 3: upgrade forerec"),
        ('{"version": true}', "format version is True"),
        ('{"version": 1}', "lacks the entry 'size'"),
        ('{"version": 3}', "`tables` is missing. Write it again"),
        ('{"version": 2, "rows": "3"}', "`tables.only.rows` is '3' .*integer"),
        ('{"version": 2, "rows": 3, "row": 4}', "`row` is 4 .*not permitted"),
        ("[]", "not a JSON object"),
        ('{"version', "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
    ],
)
def test_an_error_names_the_file_and_the_field(text, message):
    with pytest.raises(InputError, match=f"^m.json .*{message}"):
        PLAIN.parse(text, "m.json")


def test_a_sealed_file_is_checked(tmp_path):
    file, text = tmp_path / "m.json", json.dumps(SEALED.seal(WANTED))
    with pytest.raises(StorageError, match=r"m\.json cannot be read \(No such file"):
        SEALED.read(file)
    file.write_text(text)
    assert SEALED.read(file) == WANTED
    with pytest.raises(StorageError, match="checksum does not match"):
        SEALED.parse(text.replace('"rows": 3', '"rows": 4'), file)
    with pytest.raises(StorageError, match="not in the format 'model'"):
        SEALED.parse(text.replace('"model"', '"plan"'), file)
