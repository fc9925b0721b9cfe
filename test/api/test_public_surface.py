import re

from test.helpers import FIXTURES
from test.helpers.public_surface import facts

PINNED = set((FIXTURES / "public_surface.txt").read_text().splitlines())


def test_nothing_released_has_gone_or_changed():
    # A required parameter may get a default.
    kept = {line for fact in facts() for line in (fact, re.sub(r"=.*(?=\) at \d+$)", "", fact))}
    assert sorted(PINNED - kept) == [], "programs rely on these"


def test_nothing_has_become_public_unnoticed():
    assert sorted(set(facts()) - PINNED) == [], "add these lines to fixtures/public_surface.txt"
