"""Translating a fixed sample of the validation text during training."""

import functools
import random
from collections.abc import Callable, Sequence

from sockeye_like.core.metric_names import LENGTH_METRIC, TEXT_METRICS
from sockeye_like.data.text.parallel_text import Row
from sockeye_like.families.text.collators import Collator
from sockeye_like.families.text.family import TextConfig
from sockeye_like.families.text.model import TextModel
from sockeye_like.families.text.options import TextSettings
from sockeye_like.inference.options import SearchOptions
from sockeye_like.inference.text.pipeline import Pipeline
from sockeye_like.inference.text.requests import Request
from sockeye_like.inference.text.torch_engine import TorchEngine
from sockeye_like.inference.text.translator import Translator
from sockeye_like.metrics.scores import choose_tokenizer, corpus_metrics, length_ratio, word_count
from sockeye_like.nn.fast_paths import sparing_memory
from sockeye_like.storage.lines import split_tokens
from sockeye_like.tokenizers.splitters import join_marked_subwords
from sockeye_like.tokenizers.tokenizer import RowSplitter, Tokenizers, split_tag

_SEARCH = SearchOptions(batch_size=32)
#: The longer a sentence, the more shifts TER tries for each word, and a poor output may then cost more than decoding.
_MOST_WORDS_FOR_TER = 20


def validation_sample(rows: Sequence[Row], size: int, splitter: RowSplitter, max_lengths: Sequence[int]) -> list[Row]:
    """Up to `size` rows, or all. Those over the length limit are left out, as they are from the loss."""

    def fits(row: Row) -> bool:
        lengths = len(splitter.split_source(row[0])), len(splitter.split_target(row[1]))
        return all(0 < length <= most for length, most in zip(lengths, max_lengths, strict=True))

    sample = rows
    if 0 < size < len(rows):
        # Not the run's seed: scores stay comparable between runs.
        sample = [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), size))]
    return list(filter(fits, sample)) or [next(filter(fits, rows))]


class SampleTranslator:
    def __init__(
        self,
        model: TextModel,
        config: TextConfig,
        tokenizers: Tokenizers,
        collator: Collator,
        rows: Sequence[Row],
        settings: TextSettings,
    ) -> None:
        def translator_now() -> Translator:
            with sparing_memory(settings.execution.parallel == "fsdp"):
                return Translator(TorchEngine([model], collator), tokenizers, [config])

        self._translator_now = translator_now
        self._raw_text = tokenizers.takes_raw_text
        tags, targets = zip(*(split_tag(row[1]) if config.shape.tags else ("", row[1]) for row in rows), strict=True)
        factors = slice(2, 2 + tokenizers.factor_counts[0])
        self._requests = [Request(row[0], factors=row[factors], tag=tag) for row, tag in zip(rows, tags, strict=True)]
        self.inputs = [" ".join(split_tokens(f"{request.tag} {request.text}")) for request in self._requests]
        self.references = [" ".join(split_tokens(target)) for target in targets]
        whole, tokenizer = list(map(self.whole_words, self.references)), settings.checkpoints.metric_tokenizer
        if tokenizer == "auto":
            tokenizer = choose_tokenizer(whole, settings.languages.directions[0][1], self._raw_text)
        self._corpus_metrics = corpus_metrics(tokenizer)
        self.scorers: dict[str, Callable[[list[str], list[str]], float]] = {
            name: self._corpus_metrics[name] for name in TEXT_METRICS
        }
        if not settings.length.length_task:
            # Sockeye has the mean length ratio under this name.
            self.scorers[LENGTH_METRIC] = functools.partial(length_ratio, tokenize=tokenizer)
        lengths = list(map(word_count(tokenizer), whole))
        needs_ter = "ter" in (settings.stopping.optimized_metric, settings.checkpoints.cache_metric)
        if not needs_ter and sum(length**4 for length in lengths) > _MOST_WORDS_FOR_TER**3 * sum(lengths):
            del self.scorers["ter"]
        self.shown = [name for name in ("bleu", "chrf", "ter") if name in self.scorers]

    def describe(self) -> str:
        bleu = self._corpus_metrics["bleu"]
        bleu(["a"], ["a"])
        signature = bleu.signature and bleu.signature()
        line = f"Checkpoint decoder: {len(self.inputs):,} sentences, beam {_SEARCH.beam_size}, BLEU {signature}"
        return line if "ter" in self.scorers else f"{line}; no TER, which is slow on sentences this long"

    def decode(self, at_each_step: Callable[[], None]) -> list[str]:
        found = Pipeline(self._translator_now(), _SEARCH, at_each_step=at_each_step).translate(self._requests)
        return [best.text for best, *_ in found]

    def whole_words(self, line: str) -> str:
        return line if self._raw_text else join_marked_subwords(line)
