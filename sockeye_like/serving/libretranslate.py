"""LibreTranslate's routes: ``/translate`` and ``/languages``."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from sockeye_like.core.errors import UserError
from sockeye_like.data.text.language_check import can_identify_languages, likeliest_language
from sockeye_like.data.text.languages import english_name
from sockeye_like.serving.batching import Batcher
from sockeye_like.serving.gate import Gate, form_of, media_type
from sockeye_like.serving.options import ServeSettings
from sockeye_like.serving.text_models import Direction, TextKind, TextModel

#: Of a request to translate. Others are ignored, as LibreTranslate ignores them.
FIELDS = ("q", "source", "target", "format", "alternatives", "api_key")
FORMATS = ("text", "html")
#: JSON and forms spell a character with up to twelve bytes.
_BYTES_A_CHARACTER, _OTHER_BYTES = 12, 4096
_BATCHES_AT_ONCE = 4


class LibreTranslate:
    def __init__(self, app: FastAPI, gate: Gate, settings: ServeSettings) -> None:
        #: Filled before the gate is ready
        self.models: dict[Direction, TextModel] = {}
        self._gate, self._most_characters = gate, settings.limits.max_characters
        self._most_bytes = _BYTES_A_CHARACTER * self._most_characters + _OTHER_BYTES
        self._batcher = Batcher(self._run, _BATCHES_AT_ONCE * settings.search.batch_size)
        app.post("/translate")(gate.guarded(self._translate, self._most_bytes, _error))
        app.api_route("/languages", methods=["GET", "POST"])(gate.guarded(self._languages, _OTHER_BYTES, _error))

    def _run(self, kind: TextKind, lines: list[str]) -> list[list[str]]:
        self._gate.batch_sizes.labels("text").observe(len(lines))
        return self.models[kind.direction].translate(kind, lines)

    async def _languages(self, _: Request) -> Response:
        codes = dict.fromkeys(code for direction in self.models for code in direction)
        targets = {code: [target for source, target in self.models if source == code] for code in codes}
        return JSONResponse([{"code": code, "name": _name_of(code), "targets": targets[code]} for code in codes])

    async def _translate(self, request: Request) -> Response:
        fields = {name: value for name, value in (await self._fields(request)).items() if name in FIELDS}
        if not self._gate.has_key(request, fields.get("api_key")):
            raise HTTPException(403, "Invalid API key.")
        texts, alternatives = self._texts(fields), _alternatives(fields)
        if (text_format := fields.get("format") or "text") not in FORMATS:
            raise UserError("format must be text or html.")
        direction, confidence = self._direction(fields, texts)
        kind = TextKind(
            direction, text_format == "html", min(1 + alternatives, self.models[direction].most_translations)
        )
        lines = [[text] if kind.is_html else text.split("\n") for text in texts]
        found = iter(await self._batcher.submit(kind, [line.removesuffix("\r") for own in lines for line in own]))
        choices = [_joined(own, [next(found) for _ in own]) for own in lines]
        answer: dict[str, list[Any]] = {"translatedText": [best for best, *_ in choices]}
        if fields["source"] == "auto":
            answer["detectedLanguage"] = [{"confidence": confidence, "language": direction[0]}] * len(texts)
        if alternatives:
            answer["alternatives"] = [others for _, *others in choices]
        return JSONResponse(answer if isinstance(fields["q"], list) else {key: own for key, (own,) in answer.items()})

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

    def _direction(self, fields: Mapping[str, Any], texts: Sequence[str]) -> tuple[Direction, float]:
        """With the confidence in its source, from 0 to 100. That is 0 where there was no choice."""
        source, target = fields["source"].lower(), fields["target"].lower()
        fitting = {
            one[0]: one for one in self.models if one[1].lower() == target and source in ("auto", one[0].lower())
        }
        if not fitting:
            served = ", ".join(" to ".join(one) for one in self.models) or "no text"
            raise UserError(f"{source[:20]} to {target[:20]} is not supported. This server translates {served}.")
        if len(fitting) == 1:
            return next(iter(fitting.values())), 0.0
        if not (can_identify_languages() and (found := likeliest_language(" ".join(texts), fitting))):
            raise UserError(f"This server cannot detect the language. Give source: {' or '.join(fitting)}.")
        return fitting[found[0]], round(100 * found[1], 1)


def _alternatives(fields: Mapping[str, Any]) -> int:
    try:
        return max(0, int(fields.get("alternatives") or 0))
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError("Invalid request: alternatives parameter is not a number.") from error


def _joined(lines: Sequence[str], found: Sequence[Sequence[str]]) -> list[str]:
    """The n-th translation of a text has the n-th of each line, or its last where it has fewer."""
    ends = ["\r" if line.endswith("\r") else "" for line in lines]
    texts = (
        "\n".join(own[min(rank, len(own) - 1)] + end for own, end in zip(found, ends, strict=True))
        for rank in range(max(map(len, found)))
    )
    return list(dict.fromkeys(texts))


def _name_of(code: str) -> str:
    try:
        return english_name(code)
    except UserError:
        return code


def _error(_: int, message: str) -> object:
    return {"error": message}
