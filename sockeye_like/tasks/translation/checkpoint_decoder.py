"""Translating a fixed sample of the validation text during training."""

import random
from collections.abc import Callable, Sequence

from sockeye_like.config.decoding import SearchOptions
from sockeye_like.config.training import TEXT_METRICS
from sockeye_like.data.codec import Codec
from sockeye_like.data.text import is_blank, split_tokens
from sockeye_like.data.tokenizers import join_marked_subwords
from sockeye_like.models.encoder_decoder import EncoderDecoder
from sockeye_like.overlap import length_ratio, overlaps
from sockeye_like.tasks.translation.model_config import ModelConfig
from sockeye_like.tasks.translation.torch_engine import TorchEngine
from sockeye_like.tasks.translation.translator import Request, Translator

_SEARCH = SearchOptions(batch_size=32)


class SampleTranslator:
    shown = ("bleu", "chrf", "ter")

    def __init__(
        self,
        model: EncoderDecoder,
        config: ModelConfig,
        codec: Codec,
        pairs: Sequence[tuple[str, str]],
        sample_size: int,
    ) -> None:
        pairs = [pair for pair in pairs if not any(map(is_blank, pair))]
        if 0 < sample_size < len(pairs):
            # Not the run's seed: scores stay comparable between runs.
            pairs = [pairs[index] for index in sorted(random.Random(0).sample(range(len(pairs)), sample_size))]
        self._translator_now = lambda: Translator(TorchEngine([model]), codec, [config])
        self._raw_text = codec.takes_raw_text
        self.inputs = [" ".join(split_tokens(source)) for source, _ in pairs]
        self.references = [" ".join(split_tokens(target)) for _, target in pairs]
        self._overlaps = overlaps("13a" if self._raw_text else "none")
        self.scorers: dict[str, Callable[[list[str], list[str]], float]] = {
            **{name: self._overlaps[name] for name in TEXT_METRICS},
            # Sockeye's key for the mean length ratio
            "length-ratio-mse": length_ratio,
        }

    def describe(self) -> str:
        bleu = self._overlaps["bleu"]
        bleu(["a"], ["a"])
        signature = bleu.signature and bleu.signature()
        return f"Checkpoint decoder: {len(self.inputs):,} sentences, beam {_SEARCH.beam_size}, BLEU {signature}"

    def decode(self, at_each_step: Callable[[], None]) -> list[str]:
        found = self._translator_now().translate(list(map(Request, self.inputs)), _SEARCH, at_each_step)
        return [best.text for best, *_ in found]

    def whole_words(self, line: str) -> str:
        return line if self._raw_text else join_marked_subwords(line)
