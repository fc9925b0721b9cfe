"""Text in, text out: splitting, long lines in pieces, batches by length, and scores."""

import logging
import math
import secrets
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sockeye_like.config.decoding import PenaltyOptions, SearchOptions
from sockeye_like.data.codec import Codec
from sockeye_like.data.vocabulary import BOS, EOS, UNK
from sockeye_like.results import Translation
from sockeye_like.search.beam import Goal, Search
from sockeye_like.search.choices import Sampling
from sockeye_like.search.scoring import Hypothesis, Penalties
from sockeye_like.tasks.translation.engine import Engine
from sockeye_like.tasks.translation.model_config import ModelConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    text: str
    #: Its place in the whole input, from 1. It seeds sampling and stands in warnings; 0 means to warn of nothing.
    line: int = 0
    #: Goes before each piece of the source
    source_prefix: str = ""
    #: What the output must begin with
    target_prefix: str = ""
    keep_target_prefix: bool = True
    use_target_prefix_all_chunks: bool = True


@dataclass(frozen=True)
class _Piece:
    source: list[int]
    goal: Goal
    #: The user's own spelling of the forced tokens, which the vocabulary may lack; none if they are to be dropped
    shown_prefix: list[str]


class Translator:
    def __init__(self, engine: Engine, codec: Codec, configs: Sequence[ModelConfig]) -> None:
        self.engine = engine
        self.codec = codec
        self.max_lengths = tuple(min(config.shape.max_lengths[side] for config in configs) for side in (0, 1))
        self._length_ratios = [config.length_ratio for config in configs]

    def translate(
        self,
        requests: Sequence[Request],
        options: SearchOptions,
        at_each_step: Callable[[], None] = lambda: None,
        after_each_batch: Callable[[float], object] = lambda _: None,
    ) -> list[list[Translation]]:
        """The best translations of each request. `after_each_batch` is told which share is done."""
        search = self._search(options)
        seed = secrets.randbits(64) if options.seed is None else options.seed
        lines = [self._pieces(request, options, seed) for request in requests]
        pieces = [piece for line in lines for piece in line]
        order = sorted(range(len(pieces)), key=lambda index: len(pieces[index].source), reverse=True)
        found: dict[int, list[Hypothesis]] = {}
        for start in range(0, len(order), options.batch_size):
            batch = order[start : start + options.batch_size]
            sources, goals = [pieces[index].source for index in batch], [pieces[index].goal for index in batch]
            found.update(zip(batch, self.engine.search(sources, goals, search, at_each_step), strict=True))
            after_each_batch(len(found) / len(pieces))
        in_order = (found[index] for index in range(len(pieces)))
        return [self._joined(line, [next(in_order) for _ in line], search, options) for line in lines]

    def penalties(self, options: PenaltyOptions) -> Penalties:
        return Penalties(
            options.length_penalty_alpha,
            options.length_penalty_beta,
            options.brevity_penalty_weight if options.brevity_penalty_type == "constant" else 0.0,
            options.brevity_penalty_constant_length_ratio or statistics.fmean(mean for mean, _ in self._length_ratios),
        )

    def _search(self, options: SearchOptions) -> Search:
        return Search(
            start=BOS,
            end=EOS,
            banned=[*self.codec.target.unspeakable, *[UNK] * options.prevent_unk],
            beam_size=1 if options.greedy else options.beam_size,
            nbest=options.nbest_size,
            penalties=self.penalties(options),
            stop_at_first=options.beam_search_stop == "first",
            sampling=None if options.sample is None else Sampling(options.sample, options.temperature, options.top_p),
        )

    def _pieces(self, request: Request, options: SearchOptions, seed: int) -> list[_Piece]:
        split = self.codec.tokenizer.split
        ids, head = (self.codec.source.encode(split(text)) for text in (request.text, request.source_prefix))
        limit = min(self.max_lengths[0], options.max_input_length or self.max_lengths[0])
        room = max(1, limit - len(head))
        pieces = []
        for start in range(0, len(ids), room):
            source = head + ids[start : start + room]
            prefix = split(request.target_prefix) if not start or request.use_target_prefix_all_chunks else []
            most = max(self._output_limit(len(source), options), len(prefix) + 1)
            goal = Goal(len(source) + 1, most, self.codec.target.encode(prefix), f"{seed}/{request.line}/{start}")
            pieces.append(_Piece(source, goal, prefix if request.keep_target_prefix else []))
        if len(pieces) > 1 and request.line:
            message = "Line %d has %d tokens, over the limit of %d. It is translated in %d pieces."
            logger.warning(message, request.line, len(head) + len(ids), limit, len(pieces))
        return pieces

    def _output_limit(self, source_length: int, options: SearchOptions) -> int:
        """In tokens, the end symbol included."""
        if options.max_output_length:
            return options.max_output_length + 1
        mean, deviation = map(max, zip(*self._length_ratios, strict=True))
        deviations = options.max_output_length_num_stds
        return math.ceil((mean + deviations * deviation if deviations >= 0 else 2) * (source_length + 1))

    def _joined(
        self, pieces: list[_Piece], found: list[list[Hypothesis]], search: Search, options: SearchOptions
    ) -> list[Translation]:
        """The n-th translation of a line joins the n-th of each piece, or its last where it has fewer."""
        if not pieces:
            return [Translation(text="", score=0.0, tokens=())]
        input_length = sum(piece.goal.input_length for piece in pieces)
        translations = []
        for rank in range(max(map(len, found))):
            parts = [hypotheses[min(rank, len(hypotheses) - 1)] for hypotheses in found]
            tokens = []
            for piece, part in zip(pieces, parts, strict=True):
                free = part.tokens[len(piece.goal.prefix) :]
                kept = [token for token in free if token != UNK or not options.strip_unknown_words]
                tokens += piece.shown_prefix + self.codec.target.decode(kept)
            length = sum(len(part.tokens) for part in parts) + 1
            cost = search.penalties.cost(sum(part.log_probability for part in parts), length, input_length)
            translations.append(Translation(text=self.codec.tokenizer.join(tokens), score=cost, tokens=tuple(tokens)))
        return sorted(translations, key=lambda translation: translation.score)
