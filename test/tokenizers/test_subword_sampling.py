import collections
import math
import random

import pytest
import sentencepiece

from sockeye_like.demos.translation import distinct_numbers, german
from sockeye_like.tokenizers.splitters import Subwords, SubwordSampler
from sockeye_like.tokenizers.vocabulary import RESERVED, Vocabulary
from test.helpers.tiny_models import UNK

LINES = [german(number) for number in distinct_numbers(200)]


def parts(kind):
    subwords = Subwords.learn(LINES, kind, 60)
    assert subwords.is_bpe() == (kind == "bpe")
    return subwords, Vocabulary([*RESERVED, *subwords.scores()])


def test_unigram_splits_are_as_likely_as_sentencepieces_full_list_says():
    (subwords, vocabulary), chance = parts("unigram"), random.Random(0)
    splits = sentencepiece.SentencePieceProcessor(model_proto=subwords.model).nbest_encode_as_pieces("einhundert", 500)
    weights = {tuple(split): math.exp(0.1 * sum(map(subwords.scores().get, split))) for split in splits}
    sampler, ids = SubwordSampler(subwords, vocabulary, 0.1), vocabulary.encode(splits[0])
    counts = collections.Counter(tuple(vocabulary.decode(sampler.resplit(ids, chance))) for _ in range(3000))
    assert len(counts) > 3 and counts.keys() <= weights.keys()
    for split, weight in weights.items():
        assert counts[split] / 3000 == pytest.approx(weight / sum(weights.values()), abs=0.03)


def test_bpe_without_dropout_is_sentencepieces_and_with_all_of_it_spells_letters():
    subwords, vocabulary = parts("bpe")
    never, always = (SubwordSampler(subwords, vocabulary, strength) for strength in (0, 1))
    for line in LINES:
        ids = vocabulary.encode(subwords.split(line))
        assert never.resplit(ids, random.Random()) == ids
        assert vocabulary.decode(always.resplit(ids, random.Random())) == list("▁" + line.replace(" ", "▁"))


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_the_text_stays_the_same_within_a_vocabulary_that_lacks_pieces(kind):
    subwords, chance = parts(kind)[0], random.Random(0)
    vocabulary = Vocabulary([*RESERVED, *dict.fromkeys(subwords.split(" ".join(LINES[:9])))])
    sampler = SubwordSampler(subwords, vocabulary, 0.3)
    for line in LINES[:9]:
        assert (
            subwords.join(vocabulary.decode(sampler.resplit(vocabulary.encode(subwords.split(line)), chance))) == line
        )
    assert sampler.resplit([4, UNK], chance) == [4, UNK]
