"""Text in, text out: splitting, long lines in pieces, batches by length, and scores."""

import collections
import contextlib
import dataclasses
import logging
import math
import secrets
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from sockeye_like.core.errors import UserError
from sockeye_like.core.results import Translation, by_rank
from sockeye_like.device.devices import in_thread_pool
from sockeye_like.device.memory import check_fits, explaining_out_of_memory
from sockeye_like.families.text.family import TextConfig
from sockeye_like.families.text.model import TextShape
from sockeye_like.inference.options import PenaltyOptions, SearchOptions
from sockeye_like.inference.text.batch_sizes import batches_of
from sockeye_like.inference.text.engine import Engine, EngineHypothesis, Line
from sockeye_like.inference.text.mbr import by_consensus
from sockeye_like.inference.text.requests import Phrases, Request
from sockeye_like.search.beam import Penalties, Sampling, Search, SearchRequest
from sockeye_like.search.constrained import LEAST_BEAM_SIZE
from sockeye_like.storage.lines import in_chunks
from sockeye_like.tokenizers.alphabet import Alphabet
from sockeye_like.tokenizers.prompts import MESSAGES, PREVIOUS, TERMS
from sockeye_like.tokenizers.splitters import join_marked_subwords
from sockeye_like.tokenizers.tokenizer import Tokenizers
from sockeye_like.tokenizers.unknown import UnknownTokens

logger = logging.getLogger(__name__)

_SMALLER_SEARCH = "Lower --batch-size, --beam-size or --max-output-length."
#: A pretrained model may spell one word of another language with many tokens.
_SPARE_TOKENS = 10
#: For MBR, after Freitag et al. (2023)
_EPSILON = 0.02
_SENTENCES_SCORED_AT_ONCE, _MOST_TOKENS_SCORED = 32, 600


@dataclass(frozen=True)
class _Piece:
    source: Line
    search_request: SearchRequest
    #: The user's spelling of the forced tokens, which the vocabulary may lack; none if they are to be dropped
    shown_prefix: list[str]
    phrases: Phrases | None


def no_translation(shape: TextShape) -> Translation:
    count = len(shape.factors[1])
    return Translation(text="", score=0.0, tokens=(), factors=((),) * count, factor_scores=(0.0,) * count)


class Translator:
    def __init__(self, engine: Engine, tokenizers: Tokenizers, configs: Sequence[TextConfig]) -> None:
        self.engine = engine
        self.tokenizers, self.alphabet = tokenizers, Alphabet(tokenizers.source, configs[0].traits.seldom_read)
        self.shape, self.tag_side = configs[0].shape, configs[0].language_tag
        self.traits, self.fields = configs[0].traits, tokenizers.source.fields
        self.max_lengths = tuple(min(config.shape.max_lengths[side] for config in configs) for side in (0, 1))
        self.translates_raw_text = tokenizers.takes_raw_text and self.shape.has_source and self.traits.is_translation
        self._length_ratios = [config.length_ratio for config in configs]

    def translate(
        self,
        requests: Sequence[Request],
        options: SearchOptions,
        at_each_step: Callable[[], None] = lambda: None,
        after_each_batch: Callable[[float], object] = lambda _: None,
    ) -> list[list[Translation] | UserError]:
        """The best translations of each parsed request, or why it has none.

        `after_each_batch` is told which share is done.
        """
        search = self._search(options)
        seed = secrets.randbits(64) if options.seed is None else options.seed
        lines, errors = list[list[_Piece]](), dict[int, UserError]()
        for index, request in enumerate(requests):
            try:
                lines.append(self._pieces(request, options, seed))
            except UserError as error:
                lines.append([])
                errors[index] = error
        if options.penalties.is_learned:
            lines = self._with_predicted_lengths(lines, options)
        pieces = [piece for line in lines for piece in line]
        by_piece = self._search_all(pieces, search, options.batch_size, at_each_step, after_each_batch)
        in_order, results = (by_piece[index] for index in range(len(pieces))), list[list[Translation] | UserError]()
        for index, (request, line) in enumerate(zip(requests, lines, strict=True)):
            if not all(hypotheses := [next(in_order) for _ in line]):
                errors[index] = UserError(
                    f"no translation within the length limit has {list(request.constraints)} and avoids "
                    f"{list(request.avoid)}. Raise --max-output-length, or ask for less"
                )
            found = errors.get(index) or self._joined(line, hypotheses, search, options)
            if options.mbr and isinstance(found, list):
                whole = str if self.tokenizers.takes_raw_text else join_marked_subwords
                order = by_consensus([whole(sample.text) for sample in found], whole(request.text), options.mbr_metric)
                found = [found[place] for place in order[: options.nbest_size]]
            results.append(found)
        return results

    def phrase_fits(
        self, requests: Sequence[Request], translations: Sequence[Translation], phrases: Phrases, options: SearchOptions
    ) -> list[list[float]]:
        """For each translation and required phrase, how near the model came to writing it there. Higher is nearer."""
        tokens = list(dict.fromkeys(token for phrase in phrases.required for token in phrase))
        vocabulary, fits = self.tokenizers.target.vocabulary, []
        for batch in in_chunks(zip(requests, translations, strict=True), _SENTENCES_SCORED_AT_ONCE):
            sources, targets = [], []
            for request, translation in batch:
                # Of a sentence that is too long, the first piece gets the phrases.
                pieces = self._pieces(dataclasses.replace(request, line=0), options, 0)
                sources.append(pieces[0].source if pieces else [[]])
                written = translation.tokens[: pieces[0].search_request.limit - 1] if pieces else ()
                targets.append([vocabulary.encode([*filter(None, [request.tag]), *written])])
            for peaks in self.engine.peak_log_probabilities(sources, targets, tokens):
                peak = dict(zip(tokens, peaks, strict=True))
                # The first token counts twice, since the others were scored without it.
                fits.append([sum(peak[token] for token in (phrase[0], *phrase)) for phrase in phrases.required])
        return fits

    def token_log_probabilities(self, pairs: Sequence[tuple[Request, Sequence[str]]]) -> list[list[float]]:
        """For each request and target, those of its tokens and of its end. If any is too long, there are none."""
        texts = (" ".join(f"{request.source_prefix} {request.text}".split()) for request, _ in pairs)
        sources = [self._encoded(text, request) for text, (request, _) in zip(texts, pairs, strict=True)]
        target = self.tokenizers.target
        targets = [[target.vocabulary.encode([*filter(None, [request.tag]), *tokens])] for request, tokens in pairs]
        limits = self.max_lengths[0], self.shape.capacity[1] if self.shape.capacity else _MOST_TOKENS_SCORED
        if any(len(line[0]) > limit for lines, limit in zip((sources, targets), limits, strict=True) for line in lines):
            return []
        batches = zip(*(in_chunks(iter(lines), _SENTENCES_SCORED_AT_ONCE) for lines in (sources, targets)), strict=True)
        return [row for batch in batches for row in self.engine.token_log_probabilities(*batch)]

    def count_unknown(self, requests: Iterable[Request], unknown: UnknownTokens) -> None:
        """A language model reads its input as a target prefix."""
        tokenizer = self.tokenizers.source if self.shape.has_source else self.tokenizers.target
        for request in requests:
            text = f"{request.source_prefix} {request.text}" if self.shape.has_source else request.target_prefix
            unknown.add(request.line, tokenizer.splitter.split(text), tokenizer.vocabulary)

    def penalties(self, options: PenaltyOptions) -> Penalties:
        """The penalties expect the lengths that `input_lengths` gives."""
        means = [mean for mean, _ in self._length_ratios]
        usual = options.brevity_penalty_constant_length_ratio or statistics.fmean(means)
        return Penalties(
            options.length_penalty_alpha,
            options.length_penalty_beta,
            0.0 if options.brevity_penalty_type == "none" else options.brevity_penalty_weight,
            1.0 if options.is_learned else usual,
        )

    def input_lengths(self, sources: Sequence[Line], options: PenaltyOptions) -> list[float]:
        """The lengths with the end symbols. A learned brevity penalty scales each by its predicted ratio."""
        ratios = self.engine.length_ratios(sources) if options.is_learned else [1.0] * len(sources)
        return [ratio * (len(source[0]) + 1) for ratio, source in zip(ratios, sources, strict=True)]

    def input_length(self, request: Request, options: SearchOptions) -> float:
        """The length with which `translate` scores the request."""
        pieces = self._pieces(dataclasses.replace(request, line=0), options, 0)
        return sum(self.input_lengths([piece.source], options.penalties)[0] for piece in pieces)

    def _with_predicted_lengths(self, lines: list[list[_Piece]], options: SearchOptions) -> list[list[_Piece]]:
        batches = in_chunks(
            (piece.source for line in lines for piece in line), options.batch_size or _SENTENCES_SCORED_AT_ONCE
        )
        lengths = (length for batch in batches for length in self.input_lengths(batch, options.penalties))

        def with_length(piece: _Piece) -> _Piece:
            search_request = dataclasses.replace(piece.search_request, input_length=next(lengths))
            return dataclasses.replace(piece, search_request=search_request)

        return [list(map(with_length, line)) for line in lines]

    def _search_all(
        self,
        pieces: Sequence[_Piece],
        search: Search,
        batch_size: int | None,
        at_each_step: Callable[[], None],
        after_each_batch: Callable[[float], object],
    ) -> dict[int, list[EngineHypothesis]]:
        kinds = collections.defaultdict[tuple[bool, str | None], list[int]](list)
        for index in sorted(range(len(pieces)), key=lambda index: len(pieces[index].source[0]), reverse=True):
            kinds[bool(pieces[index].phrases), pieces[index].search_request.lexicon].append(index)
        batches, classes = list[list[int]](), len(self.tokenizers.target.vocabulary)
        for indices in kinds.values():
            positions = [len(pieces[index].source[0]) + pieces[index].search_request.limit for index in indices]
            batches += [
                indices[part] for part in batches_of(positions, batch_size, self.engine, search.beam_size, classes)
            ]
        hypotheses = max(map(len, batches), default=0) * search.beam_size
        at_once = self.engine.searches_at_once(len(batches), hypotheses)
        # Each hypothesis has logits and log-probabilities, in float32.
        check_fits(8 * at_once * hypotheses * classes, "This search", _SMALLER_SEARCH)
        wider = dataclasses.replace(search, beam_size=max(search.beam_size, LEAST_BEAM_SIZE))

        def run(batch: list[int], at_step: Callable[[], None]) -> list[list[EngineHypothesis]]:
            sources = [pieces[index].source for index in batch]
            requests = [pieces[index].search_request for index in batch]
            with explaining_out_of_memory(lambda: f"Out of memory in decoding. {_SMALLER_SEARCH}"):
                return self.engine.search(sources, requests, wider if requests[0].constraints else search, at_step)

        by_piece: dict[int, list[EngineHypothesis]] = {}
        with contextlib.closing(in_thread_pool(run, batches, at_once, at_each_step)) as results:
            for batch, nbest_lists in results:
                by_piece.update(zip(batch, nbest_lists, strict=True))
                after_each_batch(len(by_piece) / len(pieces))
        return by_piece

    def _search(self, options: SearchOptions) -> Search:
        target = self.tokenizers.target
        banned = [*target.vocabulary.banned, *target.vocabulary.encode(self.shape.tags)]
        prevents_unknown = not options.strip_unknown_words if options.prevent_unk is None else options.prevent_unk
        sampling = None if options.sample is None else Sampling(options.sample, options.temperature, options.top_p)
        return Search(
            start=target.special.start,
            end=target.special.end,
            banned=[*banned, *target.vocabulary.unknown_ids] if prevents_unknown else banned,
            beam_size=options.hypotheses,
            nbest=options.mbr or options.nbest_size,
            penalties=self.penalties(options.penalties),
            stop_at_first=options.beam_search_stop == "first",
            sampling=Sampling(epsilon=_EPSILON) if options.mbr else sampling,
            selection_threshold=None if options.skip_nvs else options.nvs_thresh,
            other_ends=target.vocabulary.other_ends,
        )

    def row_of(self, request: Request, target: str = "") -> tuple[str, ...]:
        """As in a corpus. A line may do without the fields that the program fills."""
        fields = {TERMS: "", PREVIOUS: "", MESSAGES: "[]", **request.fields}
        if missing := [name for name in self.fields if name not in fields]:
            raise UserError(f'it has no "{missing[0]}", which the prompt needs')
        return request.text, target, *map(fields.__getitem__, self.fields)

    def _encoded(self, text: str, request: Request) -> list[list[int]]:
        source = self.tokenizers.source
        if not (self.fields and text.strip()):
            return source.encode(text, request.factors)
        tokens = self.tokenizers.row_splitter(False).split_source((text, *self.row_of(request)[1:]))
        return [source.vocabulary.encode(tokens)]

    def _pieces(self, request: Request, options: SearchOptions, seed: int) -> list[_Piece]:
        if self.fields:
            text = f"{request.source_prefix} {request.text}"
            request = dataclasses.replace(request, text=text, source_prefix="")
        ids = self._encoded(request.text, request)
        head = self.tokenizers.source.encode(request.source_prefix, request.source_prefix_factors)
        forced = self.tokenizers.target.encode(request.target_prefix, request.target_prefix_factors)
        (tag,) = self.tokenizers.target.vocabulary.encode([request.tag]) if request.tag else (None,)
        limit = min(self.max_lengths[0], options.max_input_length or self.max_lengths[0])
        if self.fields and self.shape.capacity:
            # A prompt cannot be cut into pieces.
            limit = min(self.shape.capacity[0], options.max_input_length or self.shape.capacity[0])
            if len(ids[0]) > limit:
                raise UserError(f"with the prompt's fields it has {len(ids[0])} tokens, over the limit of {limit}")
        names = list(self.engine.lexicons)
        lexicon = names[0] if len(names) == 1 else request.restrict_lexicon or None
        if self.shape.capacity and head[0] and len(head[0]) >= self.shape.capacity[0]:
            raise UserError("its source prefix fills all of the model's positions. Shorten it")
        room, pieces = max(1, limit - len(head[0])), []
        for start in range(0, len(ids[0]) if self.shape.has_source else 1, room):
            source = [before + column[start : start + room] for before, column in zip(head, ids, strict=True)]
            is_forced = not start or request.use_target_prefix_all_chunks
            prefix, *of_factors = (column if is_forced else [] for column in forced)
            has_tag = self.shape.prepending_id in source[0]
            prepended = source[0].index(self.shape.prepending_id or 0) + 1 if has_tag else 0
            most = self._output_limit(len(source[0]) - prepended, options)
            # A language model's limit is on what it adds.
            most = max(most, len(prefix) + 1) if self.shape.has_source else most + len(prefix)
            required, phrases, expected = () if start else request.constraints, None, 0
            if required or request.avoid:
                phrases = Phrases(self.tokenizers.target, required, request.avoid)
                added = sum(map(len, phrases.required))
                free = request.free_length + (0 if request.keep_target_prefix else len(prefix))
                expected = free + added + 1
                # The search puts phrases off for as long as it may, so it gets little more room than they need.
                most = most if options.max_output_length else min(most + added, expected + free // 2 + _SPARE_TOKENS)
            if self.shape.capacity:
                most = min(most, self.shape.capacity[1] + 1)
                if len(prefix) >= most:
                    raise UserError(f"{len(prefix)} tokens fill all of the model's positions")
            piece_seed = f"{seed}/{request.line}/{start}" + (f"/{request.part}" if request.part else "")
            search_request = SearchRequest(
                len(source[0]) + 1, most, prefix, piece_seed, tag, of_factors, phrases, expected, lexicon
            )
            is_shown = is_forced and request.keep_target_prefix
            shown = self.tokenizers.target.splitter.split(request.target_prefix) if is_shown else []
            pieces.append(_Piece(source, search_request, shown, phrases))
        if len(pieces) > 1 and request.line:
            message = "Line %d has %d tokens, over the limit of %d. It is translated in %d pieces."
            logger.warning(message, request.line, len(head[0]) + len(ids[0]), limit, len(pieces))
        return pieces

    def _output_limit(self, source_length: int, options: SearchOptions) -> int:
        """The most tokens of an output, the end symbol included."""
        if options.max_output_length or not self.shape.has_source or MESSAGES in self.fields:
            return (options.max_output_length or self.max_lengths[1]) + 1
        mean, deviation = map(max, zip(*self._length_ratios, strict=True))
        deviations = options.max_output_length_num_stds
        usual = math.ceil((mean + deviations * deviation if deviations >= 0 else 2) * (source_length + 1))
        return usual + _SPARE_TOKENS if self.shape.capacity else usual

    def _joined(
        self, pieces: list[_Piece], nbest_lists: list[list[EngineHypothesis]], search: Search, options: SearchOptions
    ) -> list[Translation]:
        """The n-th translation of a line joins the n-th of each piece, or its last where it has fewer."""
        count, vocabulary_of_words = len(self.shape.factors[1]), self.tokenizers.target.vocabulary
        if not pieces:
            return [no_translation(self.shape)]
        input_length = sum(piece.search_request.input_length for piece in pieces)
        translations = []
        for parts in by_rank(nbest_lists):
            tokens, factors = list[str](), [list[str]() for _ in range(count)]
            for piece, part in zip(pieces, parts, strict=True):
                words, forced, shown = part.line[0], len(piece.search_request.prefix), len(piece.shown_prefix)
                spelled = (piece.phrases or vocabulary_of_words).decode(words)
                free = [
                    place
                    for place in range(forced, len(words))
                    if spelled[place] != vocabulary_of_words.unknown_token or not options.strip_unknown_words
                ]
                tokens += piece.shown_prefix + [spelled[place] for place in free]
                for factor, vocabulary, ids in zip(
                    factors, self.tokenizers.vocabularies[1][1:], part.line[1:], strict=True
                ):
                    factor += vocabulary.decode([*ids[:shown], *(ids[place] for place in free)])
            length = sum(len(part.line[0]) for part in parts) + 1
            of_words, *of_factors = map(sum, zip(*(part.log_probabilities for part in parts), strict=True))
            translations.append(
                Translation(
                    text=self.tokenizers.target.splitter.join(tokens),
                    score=search.penalties.cost(of_words, length, input_length),
                    tokens=tuple(tokens),
                    factors=tuple(map(tuple, factors)),
                    factor_scores=tuple(-value for value in of_factors),
                )
            )
        return sorted(translations, key=lambda translation: translation.score)
