"""The costs of given translations, on the scale of the search's own."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from sockeye_like.config.decoding import ScoringOptions
from sockeye_like.data.plan import Lengths, sorted_plan
from sockeye_like.tasks.translation.translator import Translator

logger = logging.getLogger(__name__)

#: Attention needs memory by the square of the length.
MAX_SCORED_TOKENS = 2048


def score_pairs(
    translator: Translator, pairs: Sequence[tuple[str, str]], options: ScoringOptions, first_line: int = 1
) -> list[float]:
    """A blank source has one translation, the blank one, which costs 0."""
    encoded = [
        [_encoded(translator, pair[side], side, options, line) for side in (0, 1)]
        for line, pair in enumerate(pairs, first_line)
    ]
    costs = [math.inf if target else 0.0 for _, target in encoded]
    scored = np.array([index for index, (source, _) in enumerate(encoded) if source], np.int64)
    if not len(scored):
        return costs
    sizes = np.array([[len(source) + 1, len(target) + 1] for source, target in encoded])
    plan, penalties = sorted_plan(Lengths(sizes.max(1), sizes[:, 1]), options, scored), translator.penalties(options)
    for planned in (plan[number].tolist() for number in range(len(plan))):
        # One overlong line must not make a whole batch as wide as itself.
        overlong = sizes[planned].max() > 2 * max(translator.max_lengths)
        for batch in [[index] for index in planned] if overlong else [planned]:
            sources, targets = zip(*(encoded[index] for index in batch), strict=True)
            for index, value in zip(batch, translator.engine.log_probabilities(sources, targets), strict=True):
                costs[index] = penalties.cost(value, int(sizes[index, 1]), int(sizes[index, 0]))
    return costs


def _encoded(translator: Translator, text: str, side: int, options: ScoringOptions, line: int) -> list[int]:
    codec, name = translator.codec, ("source", "target")[side]
    ids = (codec.source, codec.target)[side].encode(codec.tokenizer.split(text))
    limit = min(options.max_seq_len[side] or MAX_SCORED_TOKENS, MAX_SCORED_TOKENS)
    if len(ids) > limit:
        logger.warning("Line %d: the %s has %d tokens. Only the first %d are scored.", line, name, len(ids), limit)
    elif len(ids) > translator.max_lengths[side]:
        logger.warning("Line %d: the %s has %d tokens, more than the model was trained on.", line, name, len(ids))
    return ids[:limit]
