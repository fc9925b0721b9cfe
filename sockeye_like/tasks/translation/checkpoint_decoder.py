"""Translating a fixed sample of the validation text during training."""

import random
from collections.abc import Callable, Sequence

from sockeye_like.config.translate import SearchOptions
from sockeye_like.data.text import is_blank, split_tokens
from sockeye_like.data.tokenizers import join_marked_subwords
from sockeye_like.overlap import length_ratio, translation_scorers
from sockeye_like.tasks.translation.translator import Translator

_SEARCH = SearchOptions(batch_size=32)


class SampleTranslator:
    def __init__(self, translator: Translator, pairs: Sequence[tuple[str, str]], sample_size: int) -> None:
        pairs = [pair for pair in pairs if not any(map(is_blank, pair))]
        if 0 < sample_size < len(pairs):
            # Not the run's seed: scores stay comparable between runs.
            pairs = [pairs[index] for index in sorted(random.Random(0).sample(range(len(pairs)), sample_size))]
        self._translator = translator
        self._raw_text = translator.codec.takes_raw_text
        self.inputs = [" ".join(split_tokens(source)) for source, _ in pairs]
        self.references = [" ".join(split_tokens(target)) for _, target in pairs]
        # Sockeye's key for the mean length ratio
        self.scorers = translation_scorers(not self._raw_text) | {"length-ratio-mse": length_ratio}

    def decode(self, at_each_step: Callable[[], None]) -> list[str]:
        return self._translator.translate(self.inputs, _SEARCH, None, at_each_step)

    def whole_words(self, line: str) -> str:
        return line if self._raw_text else join_marked_subwords(line)
