"""What a release offers stays. A line of samples/surface.txt may only gain optional arguments."""

import re
from pathlib import Path

from tests.support import surface

TESTS = Path(__file__).parent


def test_public_signatures_and_flags_are_as_pinned():
    pinned = (TESTS / "samples/surface.txt").read_text().splitlines()
    assert [*surface.library(), *surface.commands()] == pinned


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", (TESTS.parent / "docs/api.md").read_text()))
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in surface.library()}
    assert not names - words
