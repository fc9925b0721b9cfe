"""Lines in, lines out."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sockeye_like.config.translate import SearchOptions
from sockeye_like.data.codec import Codec
from sockeye_like.data.vocabulary import BOS, EOS, PAD
from sockeye_like.errors import UserError
from sockeye_like.models.encoder_decoder import EncoderDecoder
from sockeye_like.search.beam import Hypothesis, LengthPenalty, Symbols, beam_search
from sockeye_like.tasks.translation.model_config import ModelConfig
from sockeye_like.weight_files import BEST_NAME, load_weights, params_name

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Translator:
    model: EncoderDecoder
    config: ModelConfig
    codec: Codec

    @classmethod
    def read(cls, folder: Path, checkpoint: int | None, device: torch.device) -> "Translator":
        config = ModelConfig.read(folder)
        codec = Codec.read(folder, config.raw_text)
        if (len(codec.source), len(codec.target)) != config.shape.vocabulary_sizes:
            raise UserError(f"The vocabularies in {folder} do not have the sizes that its config states.")
        path = folder / (BEST_NAME if checkpoint is None else params_name(checkpoint))
        # Building a model draws its first weights; the caller's random stream is left alone.
        with torch.random.fork_rng(devices=[]):
            model = EncoderDecoder(config.shape)
        try:
            model.load_state_dict(load_weights(path))
        except RuntimeError as error:
            raise UserError(f"{path} belongs to another model than the config beside it describes.") from error
        return cls(model.to(device).eval(), config, codec)

    def translate(
        self,
        lines: Iterable[str],
        options: SearchOptions,
        first_line: int | None = 1,
        at_each_step: Callable[[], None] = lambda: None,
    ) -> list[str]:
        """One output for each line. A long line is translated in pieces, with a warning if lines have numbers."""
        longest = min(self.config.shape.max_lengths[0], options.max_input_length or math.inf)
        pieces: list[list[int]] = []
        spans = []
        for index, line in enumerate(lines):
            ids = self.codec.source.encode(self.codec.tokenizer.split(line))
            first_piece = len(pieces)
            pieces += [ids[start : start + int(longest)] for start in range(0, len(ids), int(longest))]
            spans.append(range(first_piece, len(pieces)))
            if len(ids) > longest and first_line is not None:
                logger.warning(
                    "Line %d has %d tokens, over the limit of %d. It is translated in %d pieces.",
                    *(first_line + index, len(ids), longest, len(spans[-1])),
                )
        found = self._search_sorted(pieces, options, at_each_step)
        return [self._text(token for piece in span for token in found[piece].tokens) for span in spans]

    def _text(self, ids: Iterable[int]) -> str:
        return self.codec.tokenizer.join(self.codec.target.decode(ids))

    def _search_sorted(
        self, sources: Sequence[list[int]], options: SearchOptions, at_each_step: Callable[[], None]
    ) -> dict[int, Hypothesis]:
        order = sorted(range(len(sources)), key=lambda index: len(sources[index]), reverse=True)
        found: dict[int, Hypothesis] = {}
        for start in range(0, len(order), options.batch_size):
            batch = order[start : start + options.batch_size]
            found.update(zip(batch, self._search([sources[i] for i in batch], options, at_each_step), strict=True))
        return found

    @torch.inference_mode()
    def _search(
        self, sources: Sequence[list[int]], options: SearchOptions, at_each_step: Callable[[], None]
    ) -> list[Hypothesis]:
        device = self.model.output.weight.device
        width = max(map(len, sources))
        source = torch.tensor([[*ids, EOS] + [PAD] * (width - len(ids)) for ids in sources], device=device)
        return beam_search(
            _Stepper(self.model, source[:, :, None]),
            [self._output_limit(len(ids), options) for ids in sources],
            Symbols(BOS, EOS, torch.tensor(self.codec.target.unspeakable, device=device)),
            1 if options.greedy else options.beam_size,
            LengthPenalty(options.length_penalty_alpha, options.length_penalty_beta),
            at_each_step,
        )

    def _output_limit(self, source_length: int, options: SearchOptions) -> int:
        """In tokens, the end symbol included."""
        if options.max_output_length:
            return options.max_output_length + 1
        mean, deviation = self.config.length_ratio
        deviations = options.max_output_length_num_stds
        return math.ceil((mean + deviations * deviation if deviations >= 0 else 2) * (source_length + 1))


class _Stepper:
    def __init__(self, model: EncoderDecoder, source: Tensor) -> None:
        self._model = model
        self._cache = model.start(source)

    def step(self, tokens: Tensor) -> Tensor:
        return self._model.step(tokens, self._cache)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._cache.select(hypotheses, sentences)
