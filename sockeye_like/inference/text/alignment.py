"""Which words of a translation come from which words of its source, asked of any model on any engine.

Each word of the source is left out in turn, and the words of the translation that become unlikely rely on it
(Li et al., 2019).
"""

import itertools

import numpy as np

from sockeye_like.core.languages import UNIT
from sockeye_like.inference.text.requests import Request
from sockeye_like.inference.text.restoring import Reliance
from sockeye_like.inference.text.translator import Translator
from sockeye_like.storage.lines import in_chunks

#: The work grows with the square of the length.
_MOST_UNITS = 150
_ROWS_AT_ONCE = 32


def alignment(translator: Translator, request: Request, translation: str) -> Reliance:
    """All zero for a sentence that is too long."""
    text, (source, target) = request.text, translator.tokenizers
    sources, units = list(UNIT.finditer(text)), UNIT.findall(translation)
    result = np.zeros((len(units), len(sources)))
    tokens = target.splitter.split(translation)
    ids = [*target.vocabulary.encode([request.tag] if request.tag else []), *target.vocabulary.encode(tokens)]
    if not tokens or len(sources) > _MOST_UNITS or len(ids) > (translator.shape.capacity or (0, 4 * _MOST_UNITS))[1]:
        return result
    variants = [text, *(text[: one.start()] + text[one.end() :] for one in sources)]
    lines = [source.encode(" ".join(f"{request.source_prefix} {variant}".split())) for variant in variants]
    if max(len(line[0]) for line in lines) > translator.max_lengths[0]:
        return result
    rows = [
        row[: len(tokens)]
        for chunk in in_chunks(iter(lines), _ROWS_AT_ONCE)
        for row in translator.engine.token_log_probabilities(chunk, [[ids]] * len(chunk))
    ]
    losses = np.nan_to_num(np.array(rows[0]) - np.array(rows[1:]), posinf=0).T
    # Tokens and units meet in their counts of characters, spaces aside.
    token_ends = [len("".join(target.splitter.join(tokens[: end + 1]).split())) for end in range(len(tokens))]
    unit_ends = np.cumsum(list(map(len, units)))
    for own, (start, end) in zip(losses, itertools.pairwise([0, *token_ends]), strict=True):
        first, last = np.searchsorted(unit_ends, [start, max(start, end - 1)], "right").clip(max=len(units) - 1)
        result[first : last + 1] += own
    return result.clip(min=0)
