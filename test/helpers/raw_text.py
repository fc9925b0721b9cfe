"""A small corpus of raw English and German, whose verb moves to the end."""

import itertools

from test.helpers import runs

NOUNS = {"dog": "Hund", "man": "Mann", "bird": "Vogel", "king": "König", "cook": "Koch", "fish": "Fisch"}
VERBS = {"seen": "gesehen", "heard": "gehört", "found": "gefunden"}
PAIRS = [
    (f"The {subject} has {verb} a {other}.", f"Der {NOUNS[subject]} hat einen {NOUNS[other]} {VERBS[verb]}.")
    for subject, verb, other in itertools.product(NOUNS, VERBS, NOUNS)
]
LINE, TRANSLATION = "The dog has seen a bird.", "Der Hund hat einen Vogel gesehen."


def run_on(folder, pairs):
    for part, side in itertools.product(("train", "val"), (0, 1)):
        (folder / f"{part}.{('src', 'trg')[side]}").write_text("".join(f"{pair[side]}\n" for pair in pairs))
    return runs.Run(folder, folder / "model")
