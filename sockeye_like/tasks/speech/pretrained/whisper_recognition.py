"""Transcribing with Whisper: its language, our search, word times from its attention, and its two bad habits.

Every piece is padded to a full window, as in other programs. So a model scores the same here and after export.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.loudness import is_steady
from sockeye_like.data.audio.sound import Samples
from sockeye_like.data.audio.whisper_tokens import SECONDS_A_TIME, WhisperTokens
from sockeye_like.models.pretrained.speech_description import SpeechDescription
from sockeye_like.models.pretrained.whisper import WhisperModel
from sockeye_like.nn.fast_paths import copy_for_decoding
from sockeye_like.runtime import cuda
from sockeye_like.search.alignment import attention_spans
from sockeye_like.search.beam import Goal, Search, Stepper, beam_search
from sockeye_like.search.scoring import Hypothesis
from sockeye_like.search.steppers import OneModel, log_softmax_of
from sockeye_like.tasks.speech.engine import Recognized, Traits, in_batches, timed_words
from sockeye_like.tasks.speech.inference_options import RecognitionOptions

#: Fast speech in a script of three tokens a character stays below this, so only a loop reaches it.
_TOKENS_A_SECOND, _LEAST_LIMIT = 40, 24
_LEAST_REPEATS = 4
#: Whisper's own rule: a piece has no speech if the model says so, unless it is sure of its words.
_NO_SPEECH_PROBABILITY, _SURE_LOG_PROBABILITY = 0.6, -1.0
_LEAST_SECONDS = 0.025
#: The first token is given all that comes before it, which may be music or noise.
_MOST_FIRST_FRAMES = 15


class WhisperRecognizer:
    """A `LoadedRecognizer`."""

    def __init__(
        self, model: WhisperModel, description: SpeechDescription, tokens: WhisperTokens, language: str | None
    ) -> None:
        self.model, self.description, self.tokens, self._language = model, description, tokens, language
        self.rate, seconds = description.extractor.sampling_rate, description.extractor.chunk_length
        self.traits = Traits(self.rate, 0, seconds, SECONDS_A_TIME, has_times=True, ctc_units=None)

    def move_to(self, device: torch.device) -> None:
        self.model.to(device)

    def input_of(self, samples: Samples) -> Samples:
        return samples if len(samples) >= _LEAST_SECONDS * self.rate else samples[:0]

    def recognition(self, options: RecognitionOptions) -> "_WhisperRecognition":
        if flags := options.changed("ctc_weight", "lm", "word_bonus", "lexicon", "label_lm_weight"):
            raise UserError(f"{', '.join(flags)}: not for Whisper, which has no CTC and is its own language model.")
        if (options.max_piece_seconds or 0) > self.traits.piece_seconds:
            raise UserError(
                f"--max-piece-seconds: Whisper hears at most {self.traits.piece_seconds:g} seconds at once."
            )
        language = self.tokens.language(options.source_lang) if options.source_lang else self._language
        return _WhisperRecognition(self, language, options)

    @torch.inference_mode()
    def detect_language(self, sounds: Sequence[Samples]) -> str:
        """The likeliest for all of them together."""
        first = sum(self.first_choices(self.model, self.encode(self.model, [one])) for one in sounds)
        return self.likeliest_languages(torch.as_tensor(first))[0]

    def encode(self, model: WhisperModel, sounds: Sequence[Samples]) -> Tensor:
        features = self.description.log_mel(sounds, self.description.extractor.n_samples)
        return model.encode(cuda.send(features, model.output.weight.device).to(model.output.weight.dtype))

    def first_choices(self, model: WhisperModel, memory: Tensor) -> Tensor:
        """(rows, classes) log-probabilities after the start symbol: of each language, and of there being no speech."""
        start = torch.full((len(memory), 1), self.tokens.start, device=memory.device)
        return log_softmax_of(model.output, model.decode(start, encoder_hidden_states=memory)[0][:, 0]).cpu()

    def likeliest_languages(self, first_choices: Tensor) -> list[str]:
        codes = list(self.tokens.languages)
        return [codes[place] for place in first_choices[:, list(self.tokens.languages.values())].argmax(1).tolist()]


class _WhisperRecognition:
    def __init__(self, owner: WhisperRecognizer, language: str | None, options: RecognitionOptions) -> None:
        self._owner, self._tokens, self._language, self._options = owner, owner.tokens, language, options

    @torch.inference_mode()
    def of(self, inputs: Sequence[Samples], at_each_step: Callable[[], None] = lambda: None) -> list[Recognized]:
        # Made anew for each call, since in training the weights change between them.
        model, has_sound = (
            copy_for_decoding(self._owner.model),
            [not is_steady(one, self._owner.rate) for one in inputs],
        )
        # Each hypothesis has its own copy of the encoder's keys and values.
        size = max(1, self._options.batch_size // self._options.beam)
        sounds = [one for one, is_heard in zip(inputs, has_sound, strict=True) if is_heard]
        found = iter(in_batches(sounds, size, lambda batch: self._batch(model, batch, at_each_step)))
        return [next(found) if is_heard else Recognized("", [], 0.0) for is_heard in has_sound]

    def _batch(self, model: WhisperModel, sounds: list[Samples], at_each_step: Callable[[], None]) -> list[Recognized]:
        at_each_step()
        owner, tokens = self._owner, self._tokens
        first = owner.first_choices(model, memory := owner.encode(model, sounds))
        is_known = self._language or not tokens.languages
        languages = [self._language] * len(sounds) if is_known else owner.likeliest_languages(first)
        prompts, goals = list(map(tokens.prompt, languages)), []
        for prompt, sound in zip(prompts, sounds, strict=True):
            limit = len(prompt) + _LEAST_LIMIT + round(_TOKENS_A_SECOND * len(sound) / owner.rate)
            goals.append(Goal(1, min(limit, tokens.positions), prompt[1:]))
        stepper = _AfterPrompt(OneModel(model.start_decoding(memory), model.output), len(prompts[0]), tokens)
        search = Search(tokens.start, tokens.end, tokens.banned, self._options.beam)
        best = [own[0] for own in beam_search(stepper, goals, search, memory.device, at_each_step)]
        rows = zip(memory, sounds, goals, best, first[:, tokens.no_speech].exp().tolist(), strict=True)
        return [self._result(model, *row) for row in rows]

    def _result(
        self, model: WhisperModel, memory: Tensor, sound: Samples, goal: Goal, found: Hypothesis, no_speech: float
    ) -> Recognized:
        tokens, ids, caution = self._tokens, found.tokens[len(goal.prefix) :], None
        is_sure = found.log_probability / (len(ids) + 1) > _SURE_LOG_PROBABILITY
        if not ids or (no_speech > _NO_SPEECH_PROBABILITY and not is_sure):
            return Recognized("", [], found.log_probability)
        if len(found.tokens) + 1 >= goal.limit:
            caution = "has more text than Whisper can write at once. Lower --max-piece-seconds"
            if len(shorter := without_loop(ids)) < len(ids):
                ids, caution = (
                    shorter,
                    "made Whisper loop. The repeats are left out, and words after them may be missing",
                )
        row = torch.tensor([tokens.start, *goal.prefix, *ids], device=memory.device)
        frames = max(1, round(len(sound) / self._owner.rate / SECONDS_A_TIME))
        hidden, attention = model.attend(row, memory, frames, self._owner.description.alignment_heads)
        # The place before a token predicts it, and looks at its sound. The last looks at what follows the speech.
        choices = log_softmax_of(model.output, hidden[len(goal.prefix) : -1])
        probabilities = choices.gather(1, row[len(goal.prefix) + 1 :, None])[:, 0].exp().tolist()
        spans = attention_spans(_sharpened(attention[:, len(goal.prefix) :].float().numpy(force=True)))
        spans[0] = max(0, spans[0][1] - _MOST_FIRST_FRAMES), spans[0][1]
        words = timed_words(tokens.words(ids), spans, probabilities, SECONDS_A_TIME)
        return Recognized(" ".join(tokens.decode(ids).split()), words, found.log_probability, caution=caution)


class _AfterPrompt:
    """The prompt is given, so it costs nothing. The first token after it has bans of its own."""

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
    """If they end in many repeats of some tokens, only the first of those stays."""
    for period in range(1, len(ids) // _LEAST_REPEATS + 1):
        end = len(ids)
        while end > period and ids[end - 1] == ids[end - 1 - period]:
            end -= 1
        if len(ids) - end >= max(_LEAST_LIMIT // 2, (_LEAST_REPEATS - 1) * period):
            return ids[:end]
    return ids


def _sharpened(attention: np.ndarray) -> np.ndarray:
    """From (heads, tokens, frames) weights to (tokens, frames) scores: how much more a token looks than the others."""
    scores = (attention - attention.mean(1, keepdims=True)) / (attention.std(1, keepdims=True) + 1e-9)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(scores.mean(0), ((0, 0), (3, 3)), "edge"), 7, 1)
    return np.asarray(np.median(windows, 2))
