"""From model folders and settings to a translator, and that translator as `load` hands it to Python callers."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from sockeye_like.config.options import Options
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Metric
from sockeye_like.core.results import Translation
from sockeye_like.device import cuda
from sockeye_like.families.family import LoadOptions, languages_of
from sockeye_like.families.table import text_family
from sockeye_like.families.text.family import TextFamily
from sockeye_like.families.text.model import TextModel
from sockeye_like.families.transformer.family import read_language_model
from sockeye_like.inference.base import NO_TORCH_MODULE, Inference
from sockeye_like.inference.options import EngineOptions, ScoringOptions, SearchOptions
from sockeye_like.inference.text.conversion import converted
from sockeye_like.inference.text.ctranslate2_engine import CTranslate2Engine, check_compute_type
from sockeye_like.inference.text.engine import Engine
from sockeye_like.inference.text.glossary import Glossary
from sockeye_like.inference.text.pipeline import Pipeline
from sockeye_like.inference.text.requests import Request, parse_request, with_fields
from sockeye_like.inference.text.scorer import pair_as_row, score_rows
from sockeye_like.inference.text.shortlists import Lexicon
from sockeye_like.inference.text.torch_engine import TorchEngine
from sockeye_like.inference.text.translator import Translator
from sockeye_like.nn.number_types import in_number_type
from sockeye_like.storage.model_dir import SHORTLIST_NAME, ModelDir
from sockeye_like.tokenizers.markup import in_fences
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.tokenizers.prompts import Documents
from sockeye_like.tokenizers.tokenizer import Frame
from sockeye_like.tokenizers.unknown import UnknownTokens

logger = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=Options)
NO_SOURCE = "A language model has no source to look up. It takes only a blocklist, from lexicon create-block."


class TextInference(Inference):
    advice = "This is a text model. Use translate."

    def __init__(self, options: EngineOptions, device: torch.device) -> None:
        self._translator = open_translator(_noted(options), device)

    def module(self) -> torch.nn.Module:
        if not isinstance(engine := self._translator.engine, TorchEngine):
            raise UserError(NO_TORCH_MODULE)
        engine.models_may_change = True
        modules = cast(Sequence[torch.nn.Module], engine.models)
        return modules[0] if len(modules) == 1 else torch.nn.ModuleList(modules)

    def nbest(
        self, lines: list[str], size: int, target_prefixes: list[str], search: Mapping[str, Any]
    ) -> list[list[Translation]]:
        defaults = {"nbest_size": size} | ({"beam_size": size} if size > 5 and not search.get("mbr") else {})
        search, requests = dict(search), []
        glossary = Glossary.of(search.pop("glossary")) if isinstance(search.get("glossary"), Mapping) else None
        names = "constraints", "avoid", *(["glossary"] if isinstance(search.get("glossary"), list) else ())
        columns = {name: column for name in names if (column := search.pop(name, None))}
        filled, metric = self._with_fields(lines, search.pop("fields", None)), search.pop("mbr_metric", None)
        if metric is not None and not (isinstance(metric, Metric) and search.get("mbr")):
            raise UserError("mbr_metric takes a Metric, and needs mbr, the number of samples.")
        for request, (_, is_code), prefix in zip(filled, in_fences(lines), target_prefixes, strict=True):
            try:
                own = {name: column[request.line - 1] for name, column in columns.items()}
                request = dataclasses.replace(request, target_prefix=prefix, is_code=is_code, **own)
                requests.append(parse_request(request, self._translator.shape))
            except ValueError as error:
                raise UserError(f"Line {request.line}: {error}.") from error
        options = dataclasses.replace(_noted(settings_from(SearchOptions, {**defaults, **search})), mbr_metric=metric)
        pipeline = Pipeline(self._translator, options, glossary)
        try:
            return pipeline.translate(requests)
        finally:
            pipeline.report("The input")

    def score(self, sources: list[str], targets: list[str] | None, scoring: Mapping[str, Any]) -> list[float]:
        translator = self._translator
        if translator.shape.has_source == (targets is None):
            raise UserError("A translation model scores sources and targets, and a language model one list of lines.")
        if targets is None:
            sources, targets = [""] * len(sources), sources
        scoring = dict(scoring)
        requests = self._with_fields(sources, scoring.pop("fields", None))
        rows = [pair_as_row(translator, *pair) for pair in zip(requests, targets, strict=True)]
        unknown = UnknownTokens(), UnknownTokens()
        scored = score_rows(translator, rows, _noted(settings_from(ScoringOptions, scoring)), unknown)
        unknown[0].report("The source")
        unknown[1].report("The target")
        return [result.cost for result in scored]

    def _with_fields(self, lines: Sequence[str], fields: Any) -> list[Request]:
        """`fields` are a dict for all lines, or one for each."""
        each = fields if isinstance(fields, list | tuple) else [fields or {}] * len(lines)
        if len(each) != len(lines) or not all(isinstance(given, Mapping) for given in each):
            raise UserError(f"fields takes a dict, or a dict for each of the {len(lines)} lines.")
        if any(each) and not self._translator.fields:
            raise UserError("This model's prompt has no fields. load takes another prompt.")
        requests, documents = list[Request](), Documents()
        for line, (text, given) in enumerate(zip(lines, each, strict=True), 1):
            try:
                requests.append(with_fields(Request(text, line), given, self._translator.fields, documents))
            except ValueError as error:
                raise UserError(f"Line {line}: {error}.") from error
        return requests


def read_model(name: str, languages: LanguageOptions, checkpoint: int | None = None) -> TextFamily:
    source = ModelDir.open(name)
    return text_family(source)(source, LoadOptions(languages, checkpoint))


def open_translator(options: EngineOptions, device: torch.device) -> Translator:
    sources = list(map(ModelDir.open, options.models))
    families = list(map(text_family, sources))
    options = _with_defaults_of_export(options, sources)
    checkpoints = options.checkpoints or [None] * len(sources)
    shared = options.dtype, options.clamp_to_dtype, options.modify_model
    members = [
        family(source, LoadOptions(options.languages, checkpoint, *shared))
        for family, source, checkpoint in zip(families, sources, checkpoints, strict=True)
    ]
    engine = (_on_ctranslate2 if options.engine == "ctranslate2" else _on_torch)(members, options, device)
    translator = Translator(engine, members[0].tokenizers, [member.config for member in members])
    translator.traits = translator.traits.with_languages(options.languages)
    return translator


def read_lexicon(path: str, model: TextFamily, top_k: int | None) -> Lexicon:
    lexicon = Lexicon.read(path, model.tokenizers, top_k)
    if not (lexicon.is_blocklist or model.config.shape.has_source):
        raise UserError(NO_SOURCE)
    return lexicon


def _noted(options: Settings) -> Settings:
    """Settings that have no effect are warned of, since Python shows nothing less unless logging is set up."""
    for note in options.notes():
        logger.warning("%s", note)
    return options


def _with_defaults_of_export(options: EngineOptions, sources: Sequence[ModelDir]) -> EngineOptions:
    """An export brings its languages, its shortlist and its engine."""
    if export := sources[0].export:
        shortlist = (str(export.folder / SHORTLIST_NAME),) if export.has_shortlist else ()
        languages = languages_of(sources[0], options.languages)
        options = dataclasses.replace(
            options, languages=languages, restrict_lexicon=options.restrict_lexicon or shortlist
        )
    if not (name := next((source.name for source in sources if source.exported_for == "ctranslate2"), None)):
        return options
    problems = ["Leave out --engine torch."] if options.given("engine") and options.engine == "torch" else []
    options = dataclasses.replace(options, engine="ctranslate2")
    if problems := problems or options.errors():
        raise UserError(f"{name} is an export for CTranslate2, which is the engine that runs it. {problems[0]}")
    return options


def _on_ctranslate2(members: Sequence[TextFamily], options: EngineOptions, device: torch.device) -> Engine:
    (model,) = members
    if options.modify_model:
        raise UserError(NO_TORCH_MODULE)
    # Mistakes show before a long conversion.
    lexicons = _lexicons(options, model)
    check_compute_type(options.dtype or "float32", device)
    with converted(model) as (folder, saved_as):
        return CTranslate2Engine(model, folder, _compute_type(options, saved_as, device), device, lexicons)


def _on_torch(members: Sequence[TextFamily], options: EngineOptions, device: torch.device) -> Engine:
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
        cast(TextModel, in_number_type(member.model, _compute_type(options, member.saved_as, device), device))
        for member in members
    ]
    if options.lm:
        if first.source.is_pretrained:
            raise UserError("--lm cannot join a pretrained model.")
        if first.config.shape.tags:
            raise UserError("--lm cannot join a model whose decoder starts from language tags.")
        language_model = read_language_model(options.lm, first.tokenizers.target.vocabulary)
        dtype = _compute_type(options, first.saved_as, device)
        fused = in_number_type(language_model, dtype, device), options.lm_weight
    return TorchEngine(models, first.collator, options.ensemble_mode, fused, lexicons)


def _compute_type(options: EngineOptions, saved_as: str, device: torch.device) -> str:
    # Most CPUs only emulate half precision.
    return options.dtype or (saved_as if cuda.is_gpu(device) or saved_as == "int8" else "float32")


def _lexicons(options: EngineOptions, model: TextFamily) -> dict[str, Lexicon]:
    return {name: read_lexicon(path, model, options.restrict_lexicon_topk) for name, path in options.lexicons.items()}


def _kind(member: TextFamily) -> tuple[bool, set[str], Frame, Sequence[str]]:
    return member.config.shape.has_source, set(member.config.shape.tags), member.frame, member.tokenizers.source.fields
