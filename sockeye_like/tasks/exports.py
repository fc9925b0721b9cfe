"""What giving an export back to this program means, for any task."""

import dataclasses

from sockeye_like.config.checksums import check_model_files
from sockeye_like.config.decoding import EngineOptions
from sockeye_like.config.export_file import RECORD_NAME, SHORTLIST_NAME, Export
from sockeye_like.config.options import options_of, plain_values
from sockeye_like.config.pretrained import LanguageOptions
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError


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
