"""Models that Sockeye trained, and what it gives with them."""

import json

from test.helpers import FIXTURES

MODEL = FIXTURES / "sockeye_model"
ROWS = [line.rstrip().split("\t") for line in (FIXTURES / "sockeye_results.tsv").read_text().splitlines()]
SOURCES, TARGETS, SCORES, GREEDY, BEAM_SCORES, BEAM = map(list, zip(*ROWS, strict=True))

PREPENDING_MODEL = FIXTURES / "sockeye_prepending_model"
PREPENDING_RESULTS = json.loads((FIXTURES / "sockeye_prepending.json").read_text())
