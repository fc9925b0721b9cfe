"""From model folders and settings to a translator, and that translator as `load` hands it to Python callers."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from sockeye_like.config.options import Options, options_of, plain_values
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.core.results import Translation
from sockeye_like.device import cuda
from sockeye_like.families.text.family import LoadedModel
from sockeye_like.families.text.model import TextModel
from sockeye_like.families.transformer.family import StoredModel, read_language_model
from sockeye_like.inference.options import EngineOptions, ScoringOptions, SearchOptions
from sockeye_like.inference.text.conversion import ConvertedModel, converted
from sockeye_like.inference.text.ctranslate2_engine import CTranslate2Engine, check_compute_type
from sockeye_like.inference.text.glossary import Glossary
from sockeye_like.inference.text.pipeline import Pipeline
from sockeye_like.inference.text.requests import Request, parse_request
from sockeye_like.inference.text.scorer import row_of, score_rows
from sockeye_like.inference.text.shortlists import Lexicon
from sockeye_like.inference.text.torch_engine import TorchEngine
from sockeye_like.inference.text.translator import Translator
from sockeye_like.nn.number_types import in_number_type
from sockeye_like.storage.checksums import check_model_files
from sockeye_like.storage.hub import require_extra_for
from sockeye_like.storage.model_dir import RECORD_NAME, SHORTLIST_NAME, Export, is_pretrained
from sockeye_like.tasks.spec import Inference
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.tokenizers.tokenizer import Frame
from sockeye_like.tokenizers.unknown import UnknownTokens

logger = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=Options)


class TextInference(Inference):
    advice = "This is a text model. Use translate."

    def __init__(self, options: EngineOptions, device: torch.device) -> None:
        self._translator = open_translator(_noted(options), device)

    def nbest(
        self, lines: list[str], size: int, target_prefixes: list[str], search: Mapping[str, Any]
    ) -> list[list[Translation]]:
        defaults = {"batch_size": 32, "nbest_size": size} | ({"beam_size": size} if size > 5 else {})
        search, requests = dict(search), []
        glossary = Glossary.of(search.pop("glossary")) if isinstance(search.get("glossary"), Mapping) else None
        phrases = [search.pop(name, None) or [()] * len(lines) for name in ("constraints", "avoid")]
        for line, (text, prefix, required, avoided) in enumerate(zip(lines, target_prefixes, *phrases, strict=True), 1):
            try:
                request = Request(text, line, target_prefix=prefix, constraints=required, avoid=avoided)
                requests.append(parse_request(request, self._translator.shape))
            except ValueError as error:
                raise UserError(f"Line {line}: {error}.") from error
        options = _noted(settings_from(SearchOptions, {**defaults, **search}))
        pipeline = Pipeline(self._translator, options, glossary)
        try:
            return pipeline.translate(requests)
        finally:
            pipeline.report("The input")

    def score(self, sources: list[str], targets: list[str] | None, scoring: Mapping[str, Any]) -> list[float]:
        translator = self._translator
        if translator.shape.has_source == (targets is None):
            raise UserError("A translation model scores sources and targets, and a language model one list of lines.")
        pairs = [("", line) for line in sources] if targets is None else list(zip(sources, targets, strict=True))
        rows = [row_of(translator, *pair, line) for line, pair in enumerate(pairs, 1)]
        unknown = UnknownTokens(), UnknownTokens()
        scored = score_rows(translator, rows, _noted(settings_from(ScoringOptions, scoring)), unknown)
        unknown[0].report("The source")
        unknown[1].report("The target")
        return [one.cost for one in scored]


def _noted(options: Settings) -> Settings:
    """Settings that have no effect are warned of, since Python shows nothing less unless logging is set up."""
    for note in options.notes():
        logger.warning("%s", note)
    return options


def read_model(
    name: str, languages: LanguageOptions, checkpoint: int | None, dtype: str | None = None, clamp: bool = False
) -> LoadedModel:
    return _model_reader(name, languages, checkpoint, dtype, clamp)(True)


def _model_reader(
    name: str, languages: LanguageOptions, checkpoint: int | None, dtype: str | None, clamp: bool
) -> Callable[[bool], LoadedModel]:
    """A function that gives the model with its weights for torch, or quickly without."""
    export = open_export(name, checkpoint)
    languages, folder = languages_for(export, languages), str(export.description) if export else name
    pretrained = None
    if is_pretrained(folder):
        if clamp:
            raise UserError("--clamp-to-dtype is only for this program's own models.")
        require_extra_for(folder)
        from sockeye_like.families.hf_text.family import PretrainedModel

        pretrained = PretrainedModel.read(folder, languages, dtype or (export.dtype if export else None))

    def read(with_weights: bool) -> LoadedModel:
        if pretrained:
            return pretrained.with_weights(checkpoint, dtype, export) if with_weights else pretrained
        stored = StoredModel.read(Path(folder), checkpoint, clamp, with_weights)
        stored.check_languages(languages)
        return stored

    if export and export.kind == "ctranslate2":
        exported = ConvertedModel(export.folder, export.dtype, read(False))
        return lambda _: exported
    return read


def open_translator(options: EngineOptions, device: torch.device) -> Translator:
    options = with_defaults_of_export(options)
    translator = (_on_ctranslate2 if options.engine == "ctranslate2" else _on_torch)(options, device)
    translator.traits = translator.traits.with_languages(options.languages)
    return translator


def _on_ctranslate2(options: EngineOptions, device: torch.device) -> Translator:
    (name,), (checkpoint,) = options.models, options.checkpoints or [None]
    read = _model_reader(name, options.languages, checkpoint, options.dtype, options.clamp_to_dtype)
    described = read(False)
    # Mistakes show before a long conversion.
    lexicons = _lexicons(options, described)
    check_compute_type(options.dtype or "float32", device)
    with converted(name, checkpoint, options.dtype, described, lambda: read(True)) as model:
        engine = CTranslate2Engine(model, _compute_type(options, model, device), device, lexicons)
    return Translator(engine, model.tokenizers, [model.config])


def _on_torch(options: EngineOptions, device: torch.device) -> Translator:
    checkpoints = options.checkpoints or [None] * len(options.models)
    members = [
        read_model(folder, options.languages, checkpoint, options.dtype, options.clamp_to_dtype)
        for folder, checkpoint in zip(options.models, checkpoints, strict=True)
    ]
    first = members[0]
    for folder, member in zip(options.models[1:], members[1:], strict=True):
        if member.tokenizers.files() != first.tokenizers.files():
            raise UserError(
                f"{folder} and {options.models[0]} have different vocabularies or subwords, so they form no ensemble. "
                "Train its members on the same prepared data."
            )
        if _kind(member) != _kind(first):
            raise UserError(
                f"{folder} and {options.models[0]} differ in task, language tags or prompt, so they form no ensemble."
            )
    lexicons, fused = _lexicons(options, first), None
    models = [
        cast(TextModel, in_number_type(one.model, _compute_type(options, one, device), device)) for one in members
    ]
    if options.lm:
        if not isinstance(first, StoredModel):
            raise UserError("--lm cannot join a pretrained model.")
        if first.config.shape.tags:
            raise UserError("--lm cannot join a model whose decoder starts from language tags.")
        language_model = read_language_model(options.lm, first.tokenizers.target.vocabulary)
        fused = in_number_type(language_model, _compute_type(options, first, device), device), options.lm_weight
    engine = TorchEngine(models, first.collator, options.ensemble_mode, fused, lexicons)
    return Translator(engine, first.tokenizers, [member.config for member in members])


def _compute_type(options: EngineOptions, model: LoadedModel, device: torch.device) -> str:
    # Most CPUs only emulate half precision.
    return options.dtype or (model.saved_as if cuda.is_gpu(device) or model.saved_as == "int8" else "float32")


def _lexicons(options: EngineOptions, model: LoadedModel) -> dict[str, Lexicon]:
    return {name: read_lexicon(path, model, options.restrict_lexicon_topk) for name, path in options.lexicons.items()}


def _kind(member: LoadedModel) -> tuple[bool, set[str], Frame]:
    return member.config.shape.has_source, set(member.config.shape.tags), member.frame


def open_export(name: str, checkpoint: int | None) -> Export | None:
    """With its files checked. None for any other model."""
    if export := Export.find(name):
        if checkpoint is not None:
            raise UserError(f"{name} is an export, which has no checkpoints.")
        check_model_files(export.folder)
    return export


def chosen_languages(options: LanguageOptions) -> dict[str, object]:
    values = plain_values(options)
    return {name: values[name] for name in options_of(LanguageOptions) if options.given(name) or options.changed(name)}


def languages_for(export: Export | None, given: LanguageOptions) -> LanguageOptions:
    """Those that it was exported with, where none are given."""
    if not (export and export.languages):
        return given
    return settings_from(LanguageOptions, export.languages | chosen_languages(given), str(export.folder / RECORD_NAME))


def with_defaults_of_export(options: EngineOptions) -> EngineOptions:
    """Its languages, its shortlist and its engine."""
    exports = list(map(Export.find, options.models))
    if first := exports[0]:
        shortlist = (str(first.folder / SHORTLIST_NAME),) if first.has_shortlist else ()
        languages = languages_for(first, options.languages)
        options = dataclasses.replace(
            options, languages=languages, restrict_lexicon=options.restrict_lexicon or shortlist
        )
    if not (converted := next((one for one in exports if one and one.kind == "ctranslate2"), None)):
        return options
    problems = ["Leave out --engine torch."] if options.given("engine") and options.engine == "torch" else []
    options = dataclasses.replace(options, engine="ctranslate2")
    if problems := problems or options.errors():
        raise UserError(
            f"{converted.folder} is an export for CTranslate2, which is the engine that runs it. {problems[0]}"
        )
    return options


NO_SOURCE = "A language model has no source to look up. It takes only a blocklist, from lexicon create-block."


def read_lexicon(path: str, model: LoadedModel, top_k: int | None) -> Lexicon:
    lexicon = Lexicon.read(path, model.tokenizers, top_k)
    if not (lexicon.is_blocklist or model.config.shape.has_source):
        raise UserError(NO_SOURCE)
    return lexicon
