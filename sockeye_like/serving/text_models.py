"""The text models of a server, by direction, and translating a batch of requests' lines with one."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import LinesFailed, UserError
from sockeye_like.core.languages import Direction, is_same_direction, may_be_same
from sockeye_like.core.results import Translation
from sockeye_like.device import cuda
from sockeye_like.families.family import chosen_languages, languages_of
from sockeye_like.inference.options import EngineOptions
from sockeye_like.inference.text.glossary import Glossary
from sockeye_like.inference.text.loading import open_translator
from sockeye_like.inference.text.pipeline import Pipeline
from sockeye_like.inference.text.requests import FACTOR_MARK, Request, parse_request
from sockeye_like.serving.options import ServeSettings
from sockeye_like.storage.model_dir import CONFIG_NAME, ModelDir
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.tokenizers.prompts import MESSAGES

#: The source language and the target language, both known
LanguagePair = tuple[str, str]
#: The settings of serve that go to each text model's engine
ENGINE_SETTINGS = ("engine", "dtype", "restrict_lexicon")


class TextKind(NamedTuple):
    """What the lines of one batch have in common."""

    model: "ServedTextModel"
    is_html: bool
    #: How many translations each line gets
    nbest: int


class ServedTextModel:
    def __init__(self, name: str, direction: LanguagePair, settings: ServeSettings, device: torch.device) -> None:
        values = {flag: getattr(settings, flag) for flag in ENGINE_SETTINGS if settings.given(flag)}
        values |= chosen_languages(settings.languages) | {"source_lang": direction[0], "target_lang": direction[1]}
        engine = settings_from(EngineOptions, {"models": name, **values})
        self._translator = translator = open_translator(engine, device)
        if not translator.shape.has_source:
            raise UserError(f"{name} is a language model. serve takes translation and speech models.")
        self._tag = _tag_for(direction[1], translator.shape.tags, name)
        self._search, self._device, text = settings.search, device, settings.search.text
        self._glossary = Glossary.read(text.glossary, settings.encoding, direction) if text.glossary else None
        #: Whether it takes a text whole, and keeps its line breaks by itself
        self.takes_lines = Pipeline(translator, settings.search, self._glossary).protects
        self.most_translations, self.fields = settings.search.hypotheses, translator.fields
        # Whatever the flags and this model cannot do together shows now, and the first request is not slow.
        line = "a" + f"{FACTOR_MARK}a" * translator.tokenizers.factor_counts[0]
        self.translate(1, [Request(line, fields={name: "" for name in self.fields if name != MESSAGES})])

    def translate(
        self, nbest: int, requests: Sequence[Request], at_each_step: Callable[[], None] = lambda: None
    ) -> list[Sequence[Translation] | UserError]:
        """The translations of each text, or why it has none. All are HTML, or none is."""
        text = dataclasses.replace(self._search.text, protect=True) if requests[0].is_html else self._search.text
        options = dataclasses.replace(self._search, text=text, nbest_size=nbest)
        try:
            tagged = (dataclasses.replace(request, tag=self._tag) for request in requests)
            requests = [parse_request(request, self._translator.shape) for request in tagged]
        except ValueError as error:
            raise UserError(f"A line is not understood: {error}.") from error
        pipeline, causes = Pipeline(self._translator, options, self._glossary, at_each_step=at_each_step), {}
        try:
            with cuda.as_current(self._device):
                results: Sequence[Sequence[Translation]] = pipeline.translate(requests)
        except LinesFailed as error:
            results, causes = error.results, dict(error.causes)
        return [
            UserError(f"A line cannot be translated: {causes[index]}.") if index in causes else translations
            for index, translations in enumerate(results)
        ]


def load_text_models(
    names: Sequence[str], settings: ServeSettings, device: torch.device
) -> dict[LanguagePair, dict[str, ServedTextModel]]:
    """The models of each direction, under the last parts of their names."""
    given, models = settings.languages.directions, dict[LanguagePair, dict[str, ServedTextModel]]()
    if len(names) > 1 and len(given) not in (1, len(names)):
        raise UserError(
            f"--source-lang and --target-lang take one language, or one for each of the {len(names)} text models."
        )
    if len(names) > 1 and settings.restrict_lexicon:
        raise UserError("--restrict-lexicon is for one text model. Export each of several with its own.")
    for number, name in enumerate(names):
        for direction in _directions(name, given if len(names) == 1 else [given[number % len(given)]]):
            if (short_name := os.path.basename(os.path.abspath(name))) in models.setdefault(direction, {}):
                raise UserError(
                    f"Two models of {' to '.join(direction)} are named {short_name}, and a request cannot choose. "
                    "Rename a folder."
                )
            models[direction][short_name] = ServedTextModel(name, direction, settings, device)
    return models


def _directions(name: str, given: Sequence[Direction]) -> list[LanguagePair]:
    """The pairs that are `given`. A side that they leave open takes each language that the model knows."""
    model = ModelDir.open(name)
    with model.using_config():
        stored = settings_from(LanguageOptions, model.config.get("languages", {}), f"{name}/{CONFIG_NAME}")
    has_one_target = not (model.is_pretrained or model.config.get("language_tag"))
    exported = languages_of(model, LanguageOptions()).directions[0]
    directions = []
    for wanted in ((pair[0] or exported[0], pair[1] or exported[1]) for pair in given):
        fitting = [known for known in stored.directions if is_same_direction(wanted, known)]
        for source, target in ((wanted[0] or known[0], wanted[1] or known[1]) for known in fitting or [wanted]):
            if not (source and target):
                raise UserError(f"{name} does not know its languages. Give --source-lang and --target-lang.")
            directions.append((source, target))
    targets = itertools.combinations((target for _, target in (*directions, *stored.directions)), 2)
    if has_one_target and not all(itertools.starmap(may_be_same, targets)):
        raise UserError(f"{name} cannot be told which language to write. That needs train --language-tag.")
    return list(dict.fromkeys(directions))


def _tag_for(target: str, tags: Sequence[str], name: str) -> str:
    fitting = [tag for tag in tags if re.fullmatch(rf"[\W_2]*{re.escape(target)}[\W_]*", tag, re.IGNORECASE)]
    if tags and len(fitting) != 1:
        raise UserError(f"{name} has the tags {' '.join(tags)}. Exactly one must name {target}, as <{target}> does.")
    return fitting[0] if tags else ""
