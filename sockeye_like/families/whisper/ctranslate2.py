"""Transcribing with a Whisper model that was exported for CTranslate2."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from sockeye_like.audio.sound import Samples
from sockeye_like.core.extras import import_ctranslate2
from sockeye_like.device import cuda
from sockeye_like.families.whisper.model import WhisperAssets
from sockeye_like.families.whisper.recognizer import (
    Aligned,
    BaseWhisperRecognizer,
    Searcher,
    WhisperHypothesis,
    WhisperRequest,
)
from sockeye_like.tokenizers.whisper import WhisperTokens


class CTranslate2Whisper(BaseWhisperRecognizer):
    def __init__(
        self,
        folder: Path,
        dtype: str,
        assets: WhisperAssets,
        tokens: WhisperTokens,
        default: WhisperRequest,
        is_tuned: bool,
    ) -> None:
        super().__init__(assets, tokens, default, is_tuned)
        self._folder, self._dtype, self._library = folder, dtype, import_ctranslate2()

    def move_to(self, device: torch.device) -> None:
        dtype = self._dtype if cuda.is_gpu(device) or self._dtype == "int8" else "float32"
        # Its OpenMP threads would compete with torch's, so each thread takes whole pieces.
        threads = {"intra_threads": 1, "inter_threads": 1 if cuda.is_gpu(device) else torch.get_num_threads()}
        self._model = self._library.models.Whisper(
            str(self._folder), device.type, device_index=device.index or 0, compute_type=dtype, **threads
        )

    def searcher(self, request: WhisperRequest, beam_size: int, at_each_step: Callable[[], None]) -> Searcher:
        def search(window: int, sounds: list[Samples]) -> list[WhisperHypothesis]:
            at_each_step()
            with ThreadPoolExecutor(self._model.num_workers) as pool:
                return list(pool.map(functools.partial(self._search, request, beam_size, window), sounds))

        return search

    def _search(self, request: WhisperRequest, beam_size: int, window: int, sound: Samples) -> WhisperHypothesis:
        features = self.assets.log_mel([sound], window).contiguous().numpy()
        memory, tokens = self._model.encode(self._library.StorageView.from_array(features)), self.tokens
        language = request.languages[0]
        if len(request.languages) > 1:
            chances = dict(self._model.detect_language(memory)[0])
            language = max(request.languages, key=lambda code: chances[f"<|{tokens.lenders.get(code, code)}|>"])
        # CTranslate2 writes half as many tokens as it is allowed in all.
        prompt, most = tokens.prompt(language, request.target), min(self.limit(sound), tokens.positions // 2)
        (result,) = self._model.generate(
            memory,
            [prompt],
            beam_size=beam_size,
            max_length=2 * most,
            suppress_tokens=tokens.banned,
            return_scores=True,
            return_no_speech_prob=True,
        )
        ids, align = result.sequences_ids[0], functools.partial(self._align, memory, self.frames(sound), prompt)
        return WhisperHypothesis(
            ids, result.scores[0] * max(1, len(ids)), result.no_speech_prob, len(ids) >= most, language, align
        )

    def _align(self, memory: Any, frames: int, prompt: list[int], ids: list[int]) -> Aligned:
        """CTranslate2 adds the prompt's last token itself, and counts feature frames, which are twice as many."""
        (result,) = self._model.align(memory, prompt[:-1], [ids], 2 * frames)
        spans = [(frames - 1, 0)] * (len(ids) + 1)
        for token, frame in result.alignments:
            spans[token] = min(spans[token][0], frame), max(spans[token][1], frame)
        return [(min(span), span[1]) for span in spans], list(result.text_token_probs)
