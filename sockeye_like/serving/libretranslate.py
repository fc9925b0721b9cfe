"""LibreTranslate's routes: ``/translate`` and ``/languages``."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import english_name, is_same_language, plain_code
from sockeye_like.core.results import Translation, by_rank
from sockeye_like.data.text.language_id import can_identify_languages, likeliest_language
from sockeye_like.inference.text.requests import Request as Line
from sockeye_like.inference.text.requests import with_fields
from sockeye_like.metrics.checks import all_faults
from sockeye_like.serving.batching import Batcher
from sockeye_like.serving.gate import Gate, form_of, media_type, while_connected
from sockeye_like.serving.options import ServeSettings
from sockeye_like.serving.text_models import LanguagePair, ServedTextModel, TextKind
from sockeye_like.tokenizers.prompts import MESSAGES, Documents

#: The fields of a request to translate. Others are for a model's prompt, or are ignored as LibreTranslate ignores them.
FIELDS = ("q", "source", "target", "model", "format", "alternatives", "glossary", "api_key")
FORMATS = ("text", "html")
#: JSON and forms spell a character with up to twelve bytes.
_BYTES_A_CHARACTER, _OTHER_BYTES = 12, 4096
_BATCHES_AT_ONCE, _CHARACTERS_A_SENTENCE = 4, 150
_LINE_END = re.compile(r"(\r?\n)")
_REGION = re.compile(r"[-_]([a-z]{2}|\d{3})\b")


class LibreTranslate:
    def __init__(self, app: Starlette, gate: Gate, settings: ServeSettings, usual_batch_size: int) -> None:
        #: The server fills this before the gate is ready.
        self.models: dict[LanguagePair, dict[str, ServedTextModel]] = {}
        self._gate, self._most_characters = gate, settings.limits.max_characters
        self._most_bytes = _BYTES_A_CHARACTER * self._most_characters + _OTHER_BYTES
        self._batcher = Batcher(self._run, _BATCHES_AT_ONCE * (settings.search.batch_size or usual_batch_size))
        gate.add_route(app, "/translate", ["POST"], self._translate, self._most_bytes, _error)
        gate.add_route(app, "/languages", ["GET", "POST"], self._languages, _OTHER_BYTES, _error)

    def _run(
        self, kind: TextKind, lines: list[Line], at_each_step: Callable[[], None]
    ) -> list[Sequence[Translation] | UserError]:
        self._gate.batch_sizes.labels("text").observe(len(lines))
        return kind.model.translate(kind.nbest, lines, at_each_step)

    async def _languages(self, _: Request) -> Response:
        codes = dict.fromkeys(code for direction in self.models for code in direction)
        targets = {code: [target for source, target in self.models if source == code] for code in codes}
        entries: list[dict[str, Any]] = [
            {"code": code, "name": _name_of(code), "targets": targets[code]} for code in codes
        ]
        for entry in entries if any(len(named) > 1 for named in self.models.values()) else ():
            entry["models"] = {target: list(self.models[entry["code"], target]) for target in entry["targets"]}
        return JSONResponse(entries)

    async def _translate(self, request: Request) -> Response:
        # The key may be in the body, which is small. So a request joins the queue only once that is whole.
        fields = await self._fields(request)
        if not self._gate.has_key(request, fields.get("api_key")):
            raise HTTPException(403, "Invalid API key.")
        with self._gate.place_in_queue():
            return await while_connected(request, self._answer(fields))

    async def _answer(self, fields: Mapping[str, Any]) -> Response:
        texts, alternatives = self._texts(fields), _alternatives(fields)
        if (text_format := fields.get("format") or "text") not in FORMATS:
            raise UserError("format must be text or html.")
        direction, confidence = self._direction(fields, texts)
        model = self._chosen(direction, fields.get("model"))
        kind = TextKind(model, text_format == "html", min(1 + alternatives, model.most_translations))
        is_whole, glossary = kind.is_html or model.takes_lines or MESSAGES in model.fields, _glossary(fields)
        lines = [[text] if is_whole else _LINE_END.split(text) for text in texts]
        requests = [Line(line, glossary=glossary, is_html=kind.is_html) for group in lines for line in group[::2]]
        in_order = iter(await self._translated(kind, self._filled(requests, fields, model.fields)))
        results = [[next(in_order) for _ in group[::2]] for group in lines]
        choices = [_joined(nbest_lists, group[1::2]) for nbest_lists, group in zip(results, lines, strict=True)]
        faults = [all_faults(best.faults for best, *_ in group) for group in results]
        answer: dict[str, list[Any]] = {"translatedText": [best for best, *_ in choices]}
        if fields["source"] == "auto":
            answer["detectedLanguage"] = [{"confidence": confidence, "language": direction[0]}] * len(texts)
        if alternatives:
            answer["alternatives"] = [others for _, *others in choices]
        if any(faults):
            answer["faults"] = faults
        return JSONResponse(answer if isinstance(fields["q"], list) else {key: item for key, (item,) in answer.items()})

    def _chosen(self, direction: LanguagePair, name: object) -> ServedTextModel:
        """Without a name, the first that was given."""
        named = self.models[direction]
        if name and not (isinstance(name, str) and name in named):
            raise UserError(f"There is no such model for {' to '.join(direction)}. There is {', '.join(named)}.")
        return named[str(name)] if name else next(iter(named.values()))

    def _filled(self, lines: Sequence[Line], fields: Mapping[str, Any], wanted: Sequence[str]) -> list[Line]:
        """The texts of a request are one document."""
        given, documents = {name: fields[name] for name in wanted if name in fields}, Documents()
        try:
            # Half of a surrogate pair is no text. Each line is translated with all the fields.
            if given and len(lines) * len(json.dumps(given, ensure_ascii=False).encode()) > self._most_bytes:
                raise ValueError("they are too long for so many lines")
            return [with_fields(line, given, wanted, documents) for line in lines]
        except (ValueError, RecursionError) as error:
            raise UserError(f"The prompt's fields cannot be used: {error}.") from error

    async def _translated(self, kind: TextKind, lines: Sequence[Line]) -> list[Sequence[Translation]]:
        sentences = sum(
            math.ceil(len(part) / _CHARACTERS_A_SENTENCE) for line in lines for part in line.text.split("\n")
        )
        translations = []
        for result in await self._batcher.submit(kind, lines, sentences):
            if isinstance(result, UserError):
                raise result
            translations.append(result)
        return translations

    async def _fields(self, request: Request) -> Mapping[str, Any]:
        if "json" not in media_type(request):
            form = await form_of(request, 0, self._most_bytes)
            if len({*request.query_params.getlist("q"), *form.getlist("q")}) > 1:
                raise UserError("A form takes one q. For several texts, send JSON with a list as q.")
            return {**request.query_params, **form}
        try:
            return {**json.loads(await request.body())}
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError("The body is not a JSON object in UTF-8.") from error

    def _texts(self, fields: Mapping[str, Any]) -> list[str]:
        if missing := [name for name in ("q", "source", "target") if not fields.get(name)]:
            raise UserError(f"Invalid request: missing {missing[0]} parameter.")
        texts = fields["q"] if isinstance(fields["q"], list) else [fields["q"]]
        if not all(isinstance(text, str) for text in (*texts, fields["source"], fields["target"])):
            raise UserError("source and target must be strings, and q a string or a list of strings.")
        if (count := sum(max(1, len(text)) for text in texts)) > self._most_characters:
            raise UserError(f"The request has {count:,} characters, and the limit is {self._most_characters:,}.")
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            raise UserError("q holds half of a surrogate pair, which is no text.") from error
        return [text.replace("\ufeff", "") for text in texts]

    def _direction(self, fields: Mapping[str, Any], texts: Sequence[str]) -> tuple[LanguagePair, float]:
        """The pair to use, and the confidence in its source from 0 to 100. That is 0 where there was no choice."""
        source, target = fields["source"].lower(), fields["target"].lower()
        distances = {}
        for served in self.models:
            pair = _distance(target, served[1]), 0 if source == "auto" else _distance(source, served[0], True)
            if math.inf not in pair:
                distances[served] = pair
        fitting = dict[str, LanguagePair]()
        for served in sorted(distances, key=distances.__getitem__)[: None if source == "auto" else 1]:
            fitting.setdefault(served[0], served)
        if not fitting:
            listed = ", ".join(" to ".join(pair) for pair in self.models) or "no text"
            raise UserError(f"{source[:20]} to {target[:20]} is not supported. This server translates {listed}.")
        if len(fitting) == 1:
            return next(iter(fitting.values())), 0.0
        if not (can_identify_languages() and (detected := likeliest_language(" ".join(texts), fitting))):
            raise UserError(f"This server cannot detect the language. Give source: {' or '.join(fitting)}.")
        return fitting[detected[0]], round(100 * detected[1], 1)


def _distance(wanted: str, served: str, is_source: bool = False) -> float:
    """0 for the same code, and infinite where a model of `served` will not do.

    ``en`` and ``en-US`` fit each other, but not ``en-GB``. So do ``zh`` and ``zh-Hans``, its usual script.
    """
    wanted, served = (code.lower().replace("_", "-") for code in (wanted, served))
    if wanted == served:
        return 0
    regions = {region for code in (wanted, served) for region in _REGION.findall(code)}
    if is_same_language(wanted, served) and len(regions) < 2:
        return 1 if "-" in served and set(served.split("-")[1:]) <= set(wanted.split("-")[1:]) else 2
    # A model may well read a variant that it cannot write.
    return 3 if is_source and plain_code(wanted) == plain_code(served) else math.inf


def _alternatives(fields: Mapping[str, Any]) -> int:
    try:
        return max(0, int(fields.get("alternatives") or 0))
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError("Invalid request: alternatives parameter is not a number.") from error


def _glossary(fields: Mapping[str, Any]) -> dict[str, str]:
    """A form gives it as JSON."""
    terms = fields.get("glossary") or {}
    with contextlib.suppress(ValueError, RecursionError):
        terms = json.loads(terms) if isinstance(terms, str) else terms
        if isinstance(terms, dict) and all(isinstance(translation, str) for translation in terms.values()):
            # Half of a surrogate pair is no text.
            json.dumps(terms, ensure_ascii=False).encode()
            return terms
    raise UserError('glossary must be a JSON object from terms to their translations, such as {"file": "Datei"}.')


def _joined(nbest_lists: Sequence[Sequence[Translation]], line_ends: Sequence[str]) -> list[str]:
    """The n-th translation of a text has the n-th of each line, or its last where it has fewer."""
    ranks = (zip(parts, [*line_ends, ""], strict=True) for parts in by_rank(nbest_lists))
    return list(dict.fromkeys("".join(part.text + end for part, end in pairs) for pairs in ranks))


def _name_of(code: str) -> str:
    try:
        return english_name(code)
    except UserError:
        return code


def _error(_: int, message: str) -> object:
    return {"error": message}
