"""Transcribing with Whisper: its language, the search, word times from its attention, and cutting its loops.

A model that was tuned here has learned to do without its padding, and hears a short piece in a short window. Wherever
it is unsure there, and for every other model, the piece is padded to a full window as in other programs.
"""

import abc
import collections
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import regex
import torch
from torch import Tensor

from sockeye_like.audio.loudness import Loudness
from sockeye_like.audio.sound import Samples
from sockeye_like.core.errors import UserError
from sockeye_like.device import cuda
from sockeye_like.families.speech.recognizer import (
    SpeechDecoder,
    SpeechHypothesis,
    SpeechRecognizer,
    SpeechTraits,
    Words,
    in_batches,
    timed_words,
)
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.families.whisper.model import WhisperAssets, WhisperModel
from sockeye_like.nn.fast_paths import copy_for_decoding
from sockeye_like.search.alignment import Spans, attention_spans
from sockeye_like.search.beam import Search, SearchRequest, Stepper, beam_search
from sockeye_like.search.steppers import OneModel, log_softmax_of
from sockeye_like.tokenizers.whisper import TIMESTAMP_SECONDS, WhisperTokens

#: Fast speech in a script of three tokens a character stays below this, so only a loop reaches it.
_TOKENS_A_SECOND, _LEAST_LIMIT = 40, 24
_LEAST_REPEATS = 4
#: Whisper's published rule: a piece has no speech if the model says so, unless it is sure of its words.
_NO_SPEECH_PROBABILITY, _SURE_LOG_PROBABILITY = 0.6, -1.0
_LEAST_SECONDS = 0.025
#: The most frames of a word's first token. This brings word times nearest to those that CTC finds.
_MOST_FIRST_FRAMES = 15
#: A short window has at least this padding, and is a multiple of it, so that pieces of like length share a batch.
_PADDING_SECONDS = 0.64
#: What the tokens of a result from a short window must have on average
_SURE_IN_A_SHORT_WINDOW = -0.1

#: Each token's first and last frame, and its probability
Aligned = tuple[Spans, list[float]]


@dataclass(frozen=True)
class WhisperHypothesis:
    """A search's result for one piece."""

    #: The tokens after the prompt, without the end symbol
    ids: list[int]
    log_probability: float
    no_speech: float
    #: Whether it has run into the length limit
    is_cut: bool
    language: str
    align: Callable[[list[int]], Aligned]


class WhisperRequest(NamedTuple):
    #: The spoken language is detected among these.
    languages: Sequence[str]
    #: The language to translate into
    target: str | None


#: It takes the samples of a window, and pieces that fit into one.
Searcher = Callable[[int, list[Samples]], list[WhisperHypothesis]]


class BaseWhisperRecognizer(SpeechRecognizer):
    """The part of Whisper's recognizer that does not depend on the engine."""

    def __init__(self, assets: WhisperAssets, tokens: WhisperTokens, default: WhisperRequest, is_tuned: bool) -> None:
        """Only a model that `is_tuned` here has learned short windows."""
        self.assets, self.tokens, self._default, self._is_tuned = assets, tokens, default, is_tuned
        self.rate, seconds = int(assets.extractor.sampling_rate), assets.extractor.chunk_length
        self.traits = SpeechTraits(
            self.rate, 0, seconds, TIMESTAMP_SECONDS, True, None, takes_language=True, target_lang=default.target
        )

    def input_of(self, samples: Samples) -> Samples:
        return samples if len(samples) >= _LEAST_SECONDS * self.rate else samples[:0]

    def decoder(self, options: RecognitionOptions) -> SpeechDecoder:
        if flags := options.changed("ctc_weight", "lm", "word_bonus", "lexicon", "label_lm_weight"):
            raise UserError(f"{', '.join(flags)}: not for Whisper, which has no CTC and is its own language model.")
        if (options.max_piece_seconds or 0) > self.traits.piece_seconds:
            raise UserError(
                f"--max-piece-seconds: Whisper hears at most {self.traits.piece_seconds:g} seconds at once."
            )
        languages = [self.tokens.language(options.source_lang)] if options.source_lang else self._default.languages
        target = self._default.target or (options.target_lang and self.tokens.code_of(options.target_lang))
        return _WhisperDecoder(self, WhisperRequest(languages, target), options)

    def check_target(self, options: RecognitionOptions) -> None:
        if self._default.target or not options.target_lang:
            return super().check_target(options)
        spoken = [self.tokens.code_of(options.source_lang)] if options.source_lang else self._default.languages
        self.assets.check_translates(spoken, self.tokens.code_of(options.target_lang))

    def choice_of(self, language: str) -> str | None:
        code, choices = self.tokens.code_of(language), self._default.languages
        return code if code in choices and len(choices) > 1 else None

    def limit(self, sound: Samples) -> int:
        """The most tokens after the prompt, with the end symbol."""
        return _LEAST_LIMIT + round(_TOKENS_A_SECOND * len(sound) / self.rate)

    def short_window(self, sound: Samples) -> int | None:
        """In samples. Past half of a full window, a second try would cost more than the first saves."""
        step = round(_PADDING_SECONDS * self.rate)
        samples = step * (math.ceil(len(sound) / step) + 1)
        return samples if self._is_tuned and 2 * samples <= self.assets.extractor.n_samples else None

    def frames(self, sound: Samples) -> int:
        return max(1, round(len(sound) / self.rate / TIMESTAMP_SECONDS))

    @abc.abstractmethod
    def searcher(self, request: WhisperRequest, beam_size: int, at_each_step: Callable[[], None]) -> Searcher:
        """A search with the weights as they are now."""


class WhisperRecognizer(BaseWhisperRecognizer):
    model: WhisperModel

    def __init__(
        self, model: WhisperModel, assets: WhisperAssets, tokens: WhisperTokens, default: WhisperRequest, is_tuned: bool
    ) -> None:
        super().__init__(assets, tokens, default, is_tuned)
        self.model = model

    def move_to(self, device: torch.device) -> None:
        self.model.to(device)

    def searcher(self, request: WhisperRequest, beam_size: int, at_each_step: Callable[[], None]) -> Searcher:
        return functools.partial(self._search, copy_for_decoding(self.model), request, beam_size, at_each_step)

    @torch.inference_mode()
    def language_scores(self, sound: Samples, codes: Sequence[str]) -> Tensor:
        """The log-probability of each of these languages."""
        first = self.first_choices(self.model, self.encode(self.model, [sound]))
        return first[0, [self.tokens.languages[code] for code in codes]]

    def encode(self, model: WhisperModel, sounds: Sequence[Samples], window: int | None = None) -> Tensor:
        features = self.assets.log_mel(sounds, window or self.assets.extractor.n_samples)
        return model.encode(cuda.send(features, model.output.weight.device).to(model.output.weight.dtype))

    def first_choices(self, model: WhisperModel, memory: Tensor) -> Tensor:
        """(rows, classes) log-probabilities after the start symbol: of each language, and of there being no speech."""
        start = torch.full((len(memory), 1), self.tokens.start, device=memory.device)
        return log_softmax_of(model.output, model.decode(start, encoder_hidden_states=memory)[0][:, 0]).cpu()

    def _likeliest(self, first_choices: Tensor, codes: Sequence[str]) -> list[str]:
        if len(codes) == 1:
            return [codes[0]] * len(first_choices)
        places = first_choices[:, [self.tokens.languages[code] for code in codes]].argmax(1)
        return [codes[place] for place in places.tolist()]

    def _search(
        self,
        model: WhisperModel,
        request: WhisperRequest,
        beam_size: int,
        at_each_step: Callable[[], None],
        window: int,
        sounds: list[Samples],
    ) -> list[WhisperHypothesis]:
        at_each_step()
        tokens, first = self.tokens, self.first_choices(model, memory := self.encode(model, sounds, window))
        languages = self._likeliest(first, request.languages)
        prompts = [tokens.prompt(language, request.target) for language in languages]
        requests = [
            SearchRequest(1, min(len(prompt) + self.limit(sound), tokens.positions), prompt[1:])
            for prompt, sound in zip(prompts, sounds, strict=True)
        ]
        stepper = _AfterPrompt(OneModel(model.start_decoding(memory), model.output), len(prompts[0]), tokens)
        search = Search(tokens.start, tokens.end, tokens.banned, beam_size)
        no_speech = first[:, tokens.no_speech].exp().tolist()
        return [
            WhisperHypothesis(
                ids=best.tokens[len(requests[row].prefix) :],
                log_probability=best.log_probability,
                no_speech=no_speech[row],
                is_cut=len(best.tokens) + 1 >= requests[row].limit,
                language=languages[row],
                align=functools.partial(self._align, model, memory[row], self.frames(sounds[row]), prompts[row]),
            )
            for row, (best, *_) in enumerate(beam_search(stepper, requests, search, memory.device, at_each_step))
        ]

    def _align(self, model: WhisperModel, memory: Tensor, frames: int, prompt: list[int], ids: list[int]) -> Aligned:
        row, last = torch.tensor([*prompt, *ids], device=memory.device), len(prompt) - 1
        hidden, attention = model.attend(row, memory, frames, self.assets.alignment_heads)
        # The place before a token predicts it, and looks at its sound. The last looks at what follows the speech.
        probabilities = log_softmax_of(model.output, hidden[last:-1]).gather(1, row[last + 1 :, None])[:, 0].exp()
        return attention_spans(_sharpened(attention[:, last:].float().numpy(force=True))), probabilities.tolist()


class _WhisperDecoder(SpeechDecoder):
    def __init__(self, recognizer: BaseWhisperRecognizer, request: WhisperRequest, options: RecognitionOptions) -> None:
        self._recognizer, self._tokens, self._request, self._options = recognizer, recognizer.tokens, request, options

    @torch.inference_mode()
    def decode(self, inputs: Sequence[Samples], at_each_step: Callable[[], None]) -> list[SpeechHypothesis]:
        # Made anew for each call, since in training the weights change between them.
        search = self._recognizer.searcher(self._request, self._options.beam, at_each_step)
        recognizer, full = self._recognizer, int(self._recognizer.assets.extractor.n_samples)
        by_window, results = collections.defaultdict[int, list[int]](list), dict[int, SpeechHypothesis | None]()
        for index, sound in enumerate(inputs):
            if not Loudness.of(sound, recognizer.rate).is_steady():
                by_window[recognizer.short_window(sound) or full].append(index)
        for window in sorted({*by_window, full}):
            indices = by_window[window]
            if window == full:
                indices = [*indices, *(index for index, result in results.items() if result is None)]
            found = self._in_window(search, window, full, [inputs[index] for index in indices])
            results.update(zip(indices, found, strict=True))
        return [results.get(index) or SpeechHypothesis("", [], 0.0) for index in range(len(inputs))]

    def _in_window(
        self, search: Searcher, window: int, full: int, sounds: list[Samples]
    ) -> list[SpeechHypothesis | None]:
        """None stands for a result of a short window that is not sure enough."""

        def run(batch: list[Samples]) -> list[SpeechHypothesis | None]:
            return [self._result(best) if window == full or _is_sure(best) else None for best in search(window, batch)]

        # Each hypothesis has its own copy of the encoder's keys and values.
        most = self._options.batch_size
        return in_batches(sounds, min(most, max(1, most * full // window // self._options.beam)), run)

    def _result(self, best: WhisperHypothesis) -> SpeechHypothesis:
        tokens, ids, warning = self._tokens, best.ids, None
        is_sure = best.log_probability / (len(ids) + 1) > _SURE_LOG_PROBABILITY
        if not ids or (best.no_speech > _NO_SPEECH_PROBABILITY and not is_sure):
            return SpeechHypothesis("", [], best.log_probability)
        if best.is_cut:
            warning = "has more text than Whisper can write at once. Lower --max-piece-seconds"
            if len(shorter := without_loop(ids)) < len(ids):
                ids = shorter
                warning = "made Whisper loop. The repeats are left out, and words after them may be missing"
        (spans, probabilities), places = best.align(ids), tokens.words(ids)
        spans = without_pauses(spans, places, [tokens.decode([token]) for token in ids])
        words = timed_words(places, spans, probabilities, TIMESTAMP_SECONDS)
        text = " ".join(tokens.decode(ids).split())
        return SpeechHypothesis(text, words, best.log_probability, warning=warning, language=best.language)


def _is_sure(best: WhisperHypothesis) -> bool:
    return bool(best.ids) and not best.is_cut and best.log_probability / (len(best.ids) + 1) > _SURE_IN_A_SHORT_WINDOW


class _AfterPrompt:
    """A `Stepper` under which the prompt costs nothing, and the first token after it has further bans."""

    def __init__(self, stepper: Stepper, prompt_length: int, tokens: WhisperTokens) -> None:
        self._stepper, self._left, self._banned = stepper, prompt_length, tokens.banned_first
        self.select = stepper.select

    def step(self, tokens: Tensor) -> Tensor:
        log_probabilities, self._left = self._stepper.step(tokens), self._left - 1
        if self._left > 0:
            return log_probabilities.zero_()
        if self._left == 0 and self._banned:
            log_probabilities.index_fill_(1, cuda.send(torch.tensor(self._banned), tokens.device), -torch.inf)
        return log_probabilities


def without_loop(ids: list[int]) -> list[int]:
    """Cuts ids that end in many repeats of some tokens after the first of those repeats."""
    for period in range(1, len(ids) // _LEAST_REPEATS + 1):
        end = len(ids)
        while end > period and ids[end - 1] == ids[end - 1 - period]:
            end -= 1
        if len(ids) - end >= max(_LEAST_LIMIT // 2, (_LEAST_REPEATS - 1) * period):
            return ids[:end]
    return ids


def without_pauses(spans: Spans, words: Words, texts: Sequence[str]) -> Spans:
    """Time warping gives every frame to a token. A pause goes to the next word's first, or to a punctuation mark."""
    spans = list(spans)
    for _, first, last in words:
        start, end = spans[first]
        spans[first] = max(start, end - _MOST_FIRST_FRAMES), end
        spoken = (place for place in range(last, first, -1) if not regex.fullmatch(r"\p{P}+", texts[place]))
        spans[last] = spans[next(spoken, first)]
    return spans


def _sharpened(attention: np.ndarray) -> np.ndarray:
    """From (heads, tokens, frames) weights to (tokens, frames) scores: how much more a token looks than the others."""
    scores = (attention - attention.mean(1, keepdims=True)) / (attention.std(1, keepdims=True) + 1e-9)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(scores.mean(0), ((0, 0), (3, 3)), "edge"), 7, 1)
    return np.asarray(np.median(windows, 2))
