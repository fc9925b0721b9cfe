"""A program that follows the last release's docs keeps working."""

from test.helpers import FIXTURES
from test.helpers.public_surface import as_lines, documented_facts, facts, from_lines

PINNED = set(from_lines((FIXTURES / "public_surface.txt").read_text().splitlines()))


def test_what_the_docs_have_promised_still_holds():
    broken = as_lines(sorted(PINNED - set(facts())))
    assert broken == [], "restore these, or add a step to CHANGELOG.md and change fixtures/public_surface.txt"


def test_all_that_the_docs_show_is_pinned():
    new = as_lines(sorted(set(documented_facts()) - PINNED))
    assert new == [], "write fixtures/public_surface.txt again with python -m test.helpers.public_surface"
