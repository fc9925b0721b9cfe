"""Trained models for Python."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import ModifyModel
from sockeye_like.core.results import Transcription, Translation
from sockeye_like.device.options import DeviceOptions
from sockeye_like.inference.base import Inference
from sockeye_like.inference.options import EngineOptions
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.tasks.table import task_of

if TYPE_CHECKING:
    from torch import nn

Folder = str | os.PathLike[str]


class Model:
    """What `load` returns. Several threads may use it at once.

    Keyword arguments are the flags of translate, score or transcribe, such as ``beam_size=1``. ``glossary`` may also
    be a dict or a dict for each line, and ``constraints`` and ``avoid`` take a list of phrases for each line. Where
    those of a line cannot be met, the other lines are still translated, and `LinesFailed` is raised with their
    results. ``fields`` fills a prompt's fields, as a dict or a dict for each line. With ``mbr``, the `Metric`
    ``mbr_metric`` takes the place of chrF.
    """

    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    @property
    def module(self) -> nn.Module:
        """The torch module, or a ``ModuleList`` of an ensemble's. Later calls see its hooks and its changed weights."""
        module: nn.Module = self._inference.module()
        return module

    def translate(
        self, lines: Iterable[str], *, target_prefixes: Iterable[str] | None = None, **search: Any
    ) -> list[str]:
        """One translation for each line, or from a language model the line continued."""
        if "nbest_size" in search:
            raise UserError("translate gives one translation a line. For several, use nbest(lines, size).")
        return [best.text for best, *_ in self.nbest(lines, 1, target_prefixes=target_prefixes, **search)]

    def nbest(
        self, lines: Iterable[str], size: int, *, target_prefixes: Iterable[str] | None = None, **search: Any
    ) -> list[list[Translation]]:
        """Up to `size` translations of each line, with their scores, best first."""
        texts = _texts(lines)
        prefixes = [""] * len(texts)
        if target_prefixes is not None:
            prefixes = _matching(texts, target_prefixes, "target prefixes")
        for name in ("constraints", "avoid"):
            if search.get(name) is not None:
                search[name] = _phrases(texts, search[name], name)
        if isinstance(terms := search.get("glossary"), list | tuple):
            if len(terms) != len(texts) or not all(isinstance(entries, Mapping | None) for entries in terms):
                raise UserError(f"glossary takes a file, a dict, or a dict for each of the {len(texts)} lines.")
            search["glossary"] = list(terms)
        return self._inference.nbest(texts, size, prefixes, search)

    def score(self, sources: Iterable[str], targets: Iterable[str] | None = None, **scoring: Any) -> list[float]:
        """The cost of each target, on the scale of `Translation.score`. A language model takes one list."""
        texts = _texts(sources)
        return self._inference.score(texts, None if targets is None else _matching(texts, targets, "targets"), scoring)

    def transcribe(self, audio: Folder | Iterable[Any], *, sample_rate: int | None = None, **search: Any) -> list[str]:
        """One text for each recording of a manifest, or of a list of audio files and arrays.

        An array is (samples,) or (samples, channels) at `sample_rate`, of floats from -1 to 1 or of int16.
        """
        return [transcription.text for transcription in self.transcriptions(audio, sample_rate=sample_rate, **search)]

    def transcriptions(
        self, audio: Folder | Iterable[Any], *, sample_rate: int | None = None, **search: Any
    ) -> list[Transcription]:
        """As `transcribe`, with scores and word times. With ``transcripts=[...]``, it finds those texts' times."""
        return self._inference.transcriptions(audio, sample_rate, search)

    def stream(self, *, sample_rate: int | None = None, **search: Any) -> Stream:
        """Transcribe a recording that is still coming in, at `sample_rate` or else at the model's rate."""
        return Stream(self._inference.stream(sample_rate, search))


class Stream:
    """What `Model.stream` returns. Each belongs to one thread at a time."""

    sample_rate: int
    #: The most seconds of further audio that a sample waits for before it is recognized
    latency: float

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._result: Transcription | None = None
        self.sample_rate, self.latency = stream.sample_rate, stream.latency

    def feed(self, samples: Any) -> str:
        """Add an array as `Model.transcribe` takes them. Returns the text so far, whose last seconds may change."""
        if self._result:
            raise UserError("This stream is finished. Model.stream makes another.")
        return str(self._stream.feed(samples))

    def finish(self) -> Transcription:
        """Recognize the rest, and return the whole."""
        self._result = self._result or self._stream.finish()
        return self._result


def load(
    path: Folder | Sequence[Folder],
    *,
    checkpoint: int | Sequence[int] | None = None,
    engine: str = "torch",
    dtype: str | None = None,
    ensemble_mode: str = "linear",
    lm: Folder | None = None,
    lm_weight: float | None = None,
    restrict_lexicon: Folder | None = None,
    restrict_lexicon_topk: int | None = None,
    source_lang: str | None = None,
    target_lang: str | None = None,
    prompt: str | None = None,
    system_prompt: str | None = None,
    chat_template: bool | None = None,
    modify_model: ModifyModel | None = None,
    use_cpu: bool = False,
    device_id: int = 0,
) -> Model:
    """Load a model once: a folder of ours or Sockeye's, an export, or a Hugging Face name or folder.

    Several make an ensemble. Without `checkpoint` the best one is used, and a GPU if there is one. A model that was
    trained with `modify_model` needs that function again.
    """
    settings: dict[str, Any] = {
        "models": path,
        "checkpoints": checkpoint,
        "dtype": dtype,
        "lm": lm,
        "lm_weight": lm_weight,
        "restrict_lexicon": restrict_lexicon,
        "restrict_lexicon_topk": restrict_lexicon_topk,
        "source_lang": source_lang,
        "target_lang": target_lang,
        "prompt": prompt,
        "system_prompt": system_prompt,
        "chat_template": chat_template,
    }
    # A default must not count as given. An export for CTranslate2, for example, brings its own engine.
    settings |= {} if engine == "torch" else {"engine": engine}
    settings |= {} if ensemble_mode == "linear" else {"ensemble_mode": ensemble_mode}
    options = dataclasses.replace(settings_from(EngineOptions, settings), modify_model=modify_model)
    if not options.models:
        raise UserError("load needs a model folder.")
    if len(options.restrict_lexicon) > 1:
        raise UserError("load takes one restrict_lexicon.")
    from sockeye_like.device.devices import choose_device

    device = choose_device(DeviceOptions(use_cpu=use_cpu, device_id=device_id))
    return Model(task_of(ModelDir.open(options.models[0])).load(options, device))


def _texts(lines: Iterable[str]) -> list[str]:
    if isinstance(lines, str):
        raise UserError("Give a list of lines, not one string. For one sentence, write [sentence].")
    texts = list(lines)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise UserError(f"Line {number} is {text!r}, not a string.")
    return [text.replace("\ufeff", "") for text in texts]


def _phrases(texts: list[str], given: Iterable[Iterable[str]], name: str) -> list[list[str]]:
    lists = list(given)
    if len(lists) != len(texts) or not all(isinstance(phrases, list | tuple) for phrases in lists):
        raise UserError(f'{name} takes a list of phrases for each of the {len(texts)} lines, such as [["Hund"], []].')
    return list(map(_texts, lists))


def _matching(texts: list[str], others: Iterable[str], name: str) -> list[str]:
    second = _texts(others)
    if len(texts) != len(second):
        raise UserError(f"There are {len(texts)} lines but {len(second)} {name}. They must match one for one.")
    return second
