"""Encoding a small parallel text, such as the validation set, in memory."""

from collections.abc import Iterable, Sequence

import numpy as np

from sockeye_like.data.codec import Codec
from sockeye_like.data.corpus import Integers, ParallelCorpus, Sequences
from sockeye_like.data.splitting import split_pairs
from sockeye_like.data.statistics import Statistics
from sockeye_like.data.vocabulary import UNK


def encode_pairs(
    pairs: Iterable[tuple[str, str]], codec: Codec, max_lengths: Sequence[int]
) -> tuple[ParallelCorpus, Statistics]:
    statistics = Statistics(list(max_lengths))
    ids: tuple[list[Integers], ...] = ([], [])
    lengths: tuple[list[Integers], ...] = ([], [])
    for chunk in split_pairs(pairs, codec.tokenizer):
        keep = statistics.admit(chunk[0].lengths, chunk[1].lengths)
        for side, (lines, vocabulary) in enumerate(zip(chunk, (codec.source, codec.target), strict=True)):
            id_of = np.array(vocabulary.encode(lines.types), np.int32)
            ids[side].append(id_of[lines.numbers[np.repeat(keep, lines.lengths)]])
            lengths[side].append(lines.lengths[keep])
            statistics.unknown[side] += int((ids[side][-1] == UNK).sum())
    source, target = (
        Sequences.from_lengths(np.concatenate(ids[side])[:, None], np.concatenate(lengths[side])) for side in (0, 1)
    )
    return ParallelCorpus(source, target), statistics
