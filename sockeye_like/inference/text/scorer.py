"""The costs of given translations, on the same scale as a search's."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sockeye_like.core.errors import UserError
from sockeye_like.data.batching import Lengths, sorted_plan
from sockeye_like.data.text.parallel_text import Row, with_tag_on_target
from sockeye_like.device.memory import explaining_out_of_memory
from sockeye_like.families.text.model import TextShape
from sockeye_like.inference.options import ScoringOptions
from sockeye_like.inference.text.engine import Line
from sockeye_like.inference.text.requests import Request, check_tag, split_factors
from sockeye_like.inference.text.translator import Translator
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.tokenizer import split_tag
from sockeye_like.tokenizers.unknown import UnknownTokens
from sockeye_like.tokenizers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

#: Attention needs memory by the square of the length.
MAX_SCORED_TOKENS = 2048


@dataclass(frozen=True)
class Scored:
    cost: float
    #: The negative log-probability of each target factor
    factor_costs: Sequence[float]
    #: The log-probability of the words, and their number with the end symbol
    log_probability: float = 0.0
    tokens: int = 0


def pair_as_row(translator: Translator, request: Request, target: str) -> Row:
    """The row of a pair whose factors and tag are written in its two lines."""
    source, line = request.text, request.line
    if translator.tag_side:
        return with_tag_on_target(source, target, translator.tag_side)
    try:
        if translator.fields:
            return translator.row_of(request, target)
        sources, targets = map(split_factors, (source, target), translator.tokenizers.factor_counts)
    except (ValueError, UserError) as error:
        raise UserError(f"Line {line}: {error}.") from error
    return sources[0], targets[0], *sources[1:], *targets[1:]


def score_rows(
    translator: Translator,
    rows: Sequence[Row],
    options: ScoringOptions,
    unknown: Sequence[UnknownTokens],
    first_line: int = 1,
) -> list[Scored]:
    """A blank source has one translation, the blank one, which costs 0. With tags, a blank target has no other cost.

    `unknown` counts the unknown tokens of each side.
    """
    shape, is_tagged = translator.shape, bool(translator.shape.tags)
    encoded = [_encoded(translator, row, options, unknown, line) for line, row in enumerate(rows, first_line)]
    counts = np.array([[len(source[0]), len(target[0])] for source, target in encoded]).reshape(-1, 2)
    can_score = ((counts[:, 0] > 0) | (not shape.has_source)) & (counts[:, 1] >= is_tagged)
    can_score &= (counts <= _most_tokens(shape)).all(1)
    results = [Scored(math.inf if pair.any() else 0.0, [0.0] * len(shape.factors[1])) for pair in counts]
    if not can_score.any():
        return results
    sizes, penalties = counts + [1, 1 - is_tagged], translator.penalties(options.penalties)
    plan = sorted_plan(Lengths(sizes.max(1), sizes[:, 1]), options.batches, np.flatnonzero(can_score))
    for planned in (plan[number].tolist() for number in range(len(plan))):
        # One overlong line must not make a whole batch as wide as itself.
        overlong = sizes[planned].max() > 2 * max(translator.max_lengths)
        for batch in [[index] for index in planned] if overlong else [planned]:
            sources, targets = zip(*(encoded[index] for index in batch), strict=True)
            with explaining_out_of_memory(lambda: "Out of memory in scoring. Lower --batch-size or --max-seq-len."):
                log_probabilities = translator.engine.log_probabilities(sources, targets)
                source_sizes = translator.input_lengths(sources, options.penalties)
            for index, source_size, (words, *factors) in zip(batch, source_sizes, log_probabilities, strict=True):
                size = int(sizes[index, 1])
                cost = penalties.cost(words, size, source_size)
                results[index] = Scored(cost, [-value for value in factors], words, size)
    return results


def _most_tokens(shape: TextShape) -> list[int]:
    return [min(capacity, MAX_SCORED_TOKENS) for capacity in shape.capacity or [MAX_SCORED_TOKENS] * 2]


def _encoded(
    translator: Translator, row: Row, options: ScoringOptions, unknown: Sequence[UnknownTokens], line: int
) -> list[Line]:
    tokenizers, shape, sides = translator.tokenizers, translator.shape, list[Line]()
    splitter = tokenizers.row_splitter(bool(shape.tags))
    try:
        if shape.tags and row[1]:
            check_tag(split_tag(row[1])[0], shape)
    except ValueError as error:
        raise UserError(f"Line {line}: {error}.") from error
    for side, name in enumerate(SIDES):
        words = splitter.split_target(row[1]) if side else splitter.split_source(row)
        tokens = [words, *(splitter.splitters[side].split(row[column]) for column in splitter.columns[side][1:])]
        ids = list(map(Vocabulary.encode, tokenizers.vocabularies[side], tokens))
        unknown[side].add(line, tokens[0], tokenizers[side].vocabulary)
        count, most, asked = len(ids[0]), _most_tokens(shape)[side], options.max_seq_len[side]
        limit = min(asked, most) if asked else count
        if limit > most:
            message = "Line %d: the %s has %d tokens, so its cost is inf. --max-seq-len %d scores its beginning."
            logger.warning(message, line, name, count, most)
        elif count > limit:
            logger.warning("Line %d: the %s has %d tokens. Only the first %d are scored.", line, name, count, limit)
        elif count > translator.max_lengths[side]:
            logger.warning("Line %d: the %s has %d tokens, more than the model was trained on.", line, name, count)
        sides.append([column[:limit] for column in ids])
    return sides
