"""What a release offers stays. A line of samples/surface.txt may only gain optional arguments."""

import inspect
import re
from pathlib import Path

from tests.support import reference, surface

TESTS = Path(__file__).parent


def test_public_signatures_and_flags_are_as_pinned():
    pinned = (TESTS / "samples/surface.txt").read_text().splitlines()
    assert [*surface.library(), *surface.commands()] == pinned


def test_the_api_page_is_what_the_docstrings_give():
    assert (TESTS.parent / "docs/api.md").read_text() == reference.page(), "run `make docs`"


def test_each_public_docstring_names_all_its_arguments():
    for name, value in surface.public_objects():
        if not surface.is_built_by_forerec(value) and not re.search("Error|Type", name):
            words = set(
                re.findall(
                    r"\w+", " ".join(each.__doc__ or "" for each in getattr(value, "__mro__", [value])[:2])
                )
            )
            assert (
                not inspect.signature(value).parameters.keys() - words - {"args", "kwargs", "unsupported"}
            ), name
