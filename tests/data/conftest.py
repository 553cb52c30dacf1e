import pytest

from tests.data.logs import as_text, make_rows, prepared, save


@pytest.fixture(scope="session")
def clean_path(tmp_path_factory):
    return save(tmp_path_factory.mktemp("clean"), as_text(make_rows()))


@pytest.fixture(scope="session")
def clean(clean_path):
    return prepared(clean_path.parent, clean_path)
