"""The translate command, with the forms of its input and output lines."""

import dataclasses
import difflib
import itertools
import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sockeye_like.cli import Invocation
from sockeye_like.cli.file_sharing import file_job
from sockeye_like.cli.options import TranslateSettings
from sockeye_like.core.errors import LinesFailed, UserError
from sockeye_like.core.results import Translation
from sockeye_like.data.tables.formats import read_plain_lines
from sockeye_like.data.text.parallel_text import ParallelText, Row
from sockeye_like.inference.text.batch_sizes import fastest_batch_size
from sockeye_like.inference.text.documents import document_reader
from sockeye_like.inference.text.loading import open_translator
from sockeye_like.inference.text.pipeline import Pipeline
from sockeye_like.inference.text.requests import FACTOR_MARK, Request, parse_request, with_fields
from sockeye_like.inference.text.translator import Translator, no_translation
from sockeye_like.storage.lines import is_blank, split_tokens
from sockeye_like.tokenizers.markup import in_fences
from sockeye_like.tokenizers.options import CONVERSATION
from sockeye_like.tokenizers.prompts import MESSAGES, PREVIOUS, TERMS, Documents

logger = logging.getLogger(__name__)
_FIELDS = {
    "text": str,
    "source_prefix": str,
    "target_prefix": str,
    "keep_target_prefix": bool,
    "use_target_prefix_all_chunks": bool,
    "factors": list,
    "source_prefix_factors": list,
    "target_prefix_factors": list,
    "constraints": list,
    "avoid": list,
    "restrict_lexicon": str,
    "glossary": dict,
}
_FORMS = {str: "a string", bool: "true or false", list: "a list of strings", dict: "an object of strings"}
_MOST_KEYS_JUDGED = 1000
#: Enough to sort by length. A chunk is written only once it is whole, and a stop loses it.
_BATCHES_IN_A_CHUNK = 32


def run(settings: TranslateSettings, invocation: Invocation) -> None:
    invocation.guard.add_inputs([settings.input or sys.stdin, *settings.model.lexicons.values()])
    with file_job(settings, settings.model, invocation, [settings.input, *settings.input_factors]) as job:
        translator = open_translator(settings.model, job.device)
        if (given := len(settings.input_factors)) not in (0, wanted := translator.tokenizers.factor_counts[0]):
            raise UserError(f"The model has {wanted} source factors, but --input-factors gives {given}.")
        if not settings.json_input and (needed := set(translator.fields) - {TERMS, PREVIOUS, MESSAGES}):
            raise UserError(f'The prompt has {{{min(needed)}}}. Give --json-input, with "{min(needed)}" in each line.')
        search = settings.search
        if settings.output_type == "benchmark" and not search.batch_size:
            # Only so does each line have a time of its own.
            search = dataclasses.replace(search, batch_size=1)
        pipeline = Pipeline(translator, search, encoding=settings.encoding)
        # Counting a file's lines also finds its problems, before any output is replaced.
        is_file = settings.input and os.path.isfile(settings.input)
        document = _document(settings) if pipeline.protects else None
        total = sum(1 for _ in document or _input_rows(settings)) if is_file else None
        invocation.logs.write_beside(settings.output, invocation.guard)
        size = settings.chunk_size or _chunk_size(
            search.batch_size or fastest_batch_size(job.device), invocation.is_shared
        )
        if document:
            # Its progress could not be counted in lines of the output.
            size = len(document)
        can_pause = size > 1 and not os.path.isfile(settings.input or sys.stdin.fileno())
        start, work = time.perf_counter(), _LineTranslator(pipeline, translator, settings)
        done = job.run(
            _input_lines(document or _requests(settings), settings, translator), total, size, work, can_pause
        )
        pipeline.report(settings.input or "Standard input")
        lines = f"{done.lines} line{'s' * (done.lines != 1)}"
        logger.info("Translated %s in %.2f s on %s.", lines, time.perf_counter() - start, job.device)
        failed, faulty, *_ = *map(int, done.sums), 0, 0
        if faulty and invocation.is_shared:
            logger.warning("%d of all lines fail a check. Each worker has named those of its share.", faulty)
        if failed:
            raise UserError(f"{failed} of the {done.lines} lines could not be translated, and are blank in the output.")


@dataclass(frozen=True)
class _InputLine:
    request: Request
    #: The line's JSON object, which JSON output repeats
    given: dict[str, Any]
    #: Why it could not be translated. Its translation is then blank, so that the output stays aligned.
    problem: str | None = None


def _chunk_size(batch_size: int, is_shared: bool) -> int:
    return _BATCHES_IN_A_CHUNK * batch_size if batch_size > 1 or is_shared else 1


def _input_rows(settings: TranslateSettings) -> Iterator[Row]:
    if settings.input and settings.input_factors:
        return ParallelText(settings.input, "", settings.encoding, settings.input_factors).rows()
    return ((line, "") for line in read_plain_lines(settings.input, settings.encoding))


def _requests(settings: TranslateSettings) -> Iterator[Request]:
    rows, same = itertools.tee(_input_rows(settings))
    for line, (row, (text, is_code)) in enumerate(zip(rows, in_fences(row[0] for row in same), strict=True), 1):
        yield Request(text, line, factors=row[2:], is_code=is_code and not row[2:])


def _document(settings: TranslateSettings) -> list[Request] | None:
    reader = None if settings.json_input else document_reader(settings.input)
    return list(reader([row[0] for row in _input_rows(settings)])) if reader else None


def _input_lines(
    requests: Iterable[Request], settings: TranslateSettings, translator: Translator
) -> Iterator[_InputLine]:
    """Each worker reads all lines, and so knows of a fence or a document that has begun in another's share."""
    documents, lexicons = Documents(), settings.model.lexicons
    for request in requests:
        text, line, given = request.text, request.line, dict[str, Any]()
        try:
            if settings.json_input and not is_blank(text):
                given = _parse_json(text, MESSAGES in translator.fields)
                values = {key: given[key] for key in _FIELDS if given.get(key) is not None}
                request = dataclasses.replace(Request("", line), **values)
            if (name := request.restrict_lexicon) and name not in lexicons and len(lexicons) != 1:
                raise ValueError(f"--restrict-lexicon gives no lexicon the name {name!r}")
            request = with_fields(request, given, translator.fields, documents)
            yield _InputLine(parse_request(request, translator.shape), given)
        except ValueError as error:
            yield _InputLine(Request("", line), given, str(error))


class _LineTranslator:
    def __init__(self, pipeline: Pipeline, translator: Translator, settings: TranslateSettings) -> None:
        self._pipeline, self._shape, self._settings = pipeline, translator.shape, settings
        self._keys_seen = {*translator.fields}

    def __call__(
        self, lines: Sequence[_InputLine], _: int, show_progress: Callable[[int], object]
    ) -> tuple[list[str], list[float]]:
        """The output lines, how many of the rows could not be translated, and how many fail a check."""
        settings, lines = self._settings, list(lines)
        for line in lines:
            for problem in filter(None, (line.problem, *_misspelled(line.given, self._keys_seen))):
                logger.warning("%s, line %d: %s.", settings.input or "Standard input", line.request.line, problem)
        start, places = time.perf_counter(), [place for place, line in enumerate(lines) if not line.problem]
        results: Sequence[Sequence[Translation]]
        try:
            results = self._pipeline.translate(
                [lines[place].request for place in places], lambda share: show_progress(int(share * len(lines)))
            )
        except LinesFailed as error:
            results = error.results
            for index, cause in error.causes.items():
                lines[places[index]] = line = dataclasses.replace(lines[places[index]], problem=cause)
                logger.warning("%s, line %d: %s.", settings.input or "Standard input", line.request.line, cause)
        translated = dict(zip(places, results, strict=True))
        nbest_lists = [translated.get(place) or [no_translation(self._shape)] for place in range(len(lines))]
        seconds, nbest = (time.perf_counter() - start) / len(lines), settings.search.nbest_size
        output_type = "json" if nbest > 1 else settings.output_type
        outputs = [_format_line(output_type, *pair, nbest, seconds) for pair in zip(lines, nbest_lists, strict=True)]
        return outputs, [sum(bool(line.problem) for line in lines), sum(bool(best.faults) for best, *_ in nbest_lists)]


def _parse_json(text: str, takes_messages: bool) -> dict[str, Any]:
    """Raises ValueError, with the cause."""
    try:
        given = json.loads(text, parse_float=_finite_or_text, parse_constant=str)
        # An escape can spell half of a surrogate pair, which is no text.
        json.dumps(given, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error})") from error
    if not isinstance(given, dict) or (given.get("text") is None and not (takes_messages and given.get(MESSAGES))):
        advice = (
            f". For conversations, add --prompt '{CONVERSATION}'"
            if isinstance(given, dict) and MESSAGES in given
            else ""
        )
        raise ValueError(f'not a JSON object with a "text"{advice}')
    for key, kind in _FIELDS.items():
        value = given.get(key)
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if not (isinstance(value, kind | None) and all(isinstance(item, str) for item in items)):
            raise ValueError(f'"{key}" must be {_FORMS[kind]}')
    return given


def _finite_or_text(number: str) -> float | str:
    """The input is repeated in the output, and JSON has no infinity."""
    return float(number) if math.isfinite(float(number)) else number


def _misspelled(given: dict[str, Any], seen: set[str]) -> Iterator[str]:
    """Warnings about custom keys that look like ours. Each key is judged once, and added to `seen`."""
    for key in given.keys() - _FIELDS.keys() - seen if len(seen) < _MOST_KEYS_JUDGED else ():
        seen.add(key)
        for meant in difflib.get_close_matches(key[:100].lower(), _FIELDS.keys() - given.keys(), 1, 0.8):
            yield f'the key "{key[:100]}" has no effect, here or later. Perhaps "{meant}" was meant'


def _format_line(
    output_type: str, line: _InputLine, translations: Sequence[Translation], nbest: int, seconds: float
) -> str:
    best = translations[0]
    if output_type == "json":
        content = line.given | _factors(best)
        content |= {"sentence_id": line.request.line, "translation": best.text, "score": _number(best.score)}
        content |= {f"factor{number}_score": _number(score) for number, score in enumerate(best.factor_scores, 1)}
        if nbest > 1:
            content["translations"] = [translation.text for translation in translations]
            content["scores"] = [list(map(_number, (entry.score, *entry.factor_scores))) for entry in translations]
            if best.factors:
                content["translations_factors"] = list(map(_factors, translations))
        content |= {"faults": best.faults} if best.faults else {}
        return json.dumps(content | ({"error": line.problem} if line.problem else {}), sort_keys=True)
    # JSON input can have line breaks, which would shift every later line of the output.
    text = best.text if line.request.is_html else best.text.replace("\n", " ")
    if output_type == "benchmark":
        words = split_tokens(line.request.text)
        return (
            f"input={' '.join(words)}\toutput={text}\tinput_tokens={len(words)}\t"
            f"output_tokens={len(best.tokens)}\ttranslation_time={seconds:.4f}"
        )
    if output_type == "translation_with_factors" and best.factors:
        return " ".join(map(FACTOR_MARK.join, zip(best.tokens, *best.factors, strict=True)))
    score, *others = (f"{number:.6f}" for number in (best.score, *best.factor_scores))
    lines = {"score": "\t".join([score, *others]), "translation_with_score": f"{score}\t{text}"}
    return lines.get(output_type, text)


def _factors(translation: Translation) -> dict[str, Any]:
    return {f"factor{number}": " ".join(tokens) for number, tokens in enumerate(translation.factors, 1)}


def _number(score: float) -> float | None:
    return score if math.isfinite(score) else None
