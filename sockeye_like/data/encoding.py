"""Encoding a small parallel text, such as the validation set, in memory."""

from collections.abc import Iterable, Sequence

import numpy as np

from sockeye_like.data.codec import Codec, RowSplitter
from sockeye_like.data.corpus import Integers, ParallelCorpus, Sequences
from sockeye_like.data.parallel_text import Row
from sockeye_like.data.splitting import split_rows
from sockeye_like.data.statistics import Statistics
from sockeye_like.data.vocabulary import UNK


def encode_rows(
    rows: Iterable[Row], codec: Codec, max_lengths: Sequence[int], is_tagged: bool = False
) -> tuple[ParallelCorpus, Statistics]:
    statistics = Statistics(list(max_lengths))
    ids: tuple[list[Integers], ...] = ([], [])
    lengths: tuple[list[Integers], ...] = ([], [])
    for chunk in split_rows(rows, RowSplitter(codec.tokenizer, codec.factor_counts, is_tagged)):
        keep = statistics.admit(chunk[0][0].lengths, chunk[1][0].lengths)
        for side, (columns, vocabularies) in enumerate(zip(chunk, codec.vocabularies, strict=True)):
            pairs = zip(columns, vocabularies, strict=True)
            encoded = [np.array(vocabulary.encode(one.types), np.int32)[one.kept(keep)] for one, vocabulary in pairs]
            ids[side].append(np.stack(encoded, 1))
            lengths[side].append(columns[0].lengths[keep])
            statistics.unknown[side] += int((encoded[0] == UNK).sum())
    source, target = (
        Sequences.from_lengths(np.concatenate(ids[side]), np.concatenate(lengths[side])) for side in (0, 1)
    )
    return ParallelCorpus(source, target), statistics
