"""OpenAI's routes for speech: ``/v1/audio/transcriptions``, ``/v1/audio/translations`` and ``/v1/models``."""

from __future__ import annotations

import asyncio
import functools
import math
import shutil
import statistics
import tempfile
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from babel import Locale
from starlette.applications import Starlette
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction, plain_code
from sockeye_like.core.results import Word
from sockeye_like.inference.speech import subtitles
from sockeye_like.serving.batching import Batcher
from sockeye_like.serving.gate import Gate, form_of, while_connected
from sockeye_like.serving.options import ServeSettings

if TYPE_CHECKING:
    # Only a server with a speech model needs that extra.
    from sockeye_like.inference.speech.transcriber import Outcome
    from sockeye_like.serving.speech_models import ServedSpeechModel

FORMATS = ("json", "text", "verbose_json", *subtitles.FORMATS)
_GRANULARITIES = "timestamp_granularities[]"
FIELDS = ("file", "model", "language", "response_format", _GRANULARITIES)
#: Clients send these values of the other fields, and they ask for nothing.
_NEUTRAL = ("", "0", "0.0", "false", "auto", "null")
_PIECES_AT_ONCE, _SECONDS_A_PIECE = 16, 30
#: MP3, AAC and Opus make a recording longer by a few of their frames.
_SECONDS_OF_PADDING = 0.5
_LEAST_CONFIDENCE = 1e-4


class OpenAIAudio:
    def __init__(self, app: Starlette, gate: Gate, settings: ServeSettings) -> None:
        #: Filled before the gate is ready
        self.models: dict[str, ServedSpeechModel] = {}
        self._gate, self._most_seconds = gate, settings.limits.max_audio_seconds
        self._batcher = Batcher(self._run, _PIECES_AT_ONCE)
        most_bytes = settings.limits.max_upload_mb * 2**20
        for route, translates in (("transcriptions", False), ("translations", True)):
            answer = functools.partial(self._transcribe, translates)
            gate.add_route(app, f"/v1/audio/{route}", ["POST"], answer, most_bytes, _error)
        gate.add_route(app, "/v1/models", ["GET"], self._list_models, 0, _error)

    def _run(self, kind: tuple[str, Direction], paths: list[str], at_each_step: Callable[[], None]) -> list[Outcome]:
        self._gate.batch_sizes.labels("speech").observe(len(paths))
        return self.models[kind[0]].transcribe(kind[1], paths, at_each_step)

    async def _list_models(self, _: Request) -> Response:
        data = [
            {
                "id": name,
                "object": "model",
                "created": 0,
                "owned_by": "sockeye_like",
                "target": model.traits.target_lang,
            }
            for name, model in self.models.items()
        ]
        return JSONResponse({"object": "list", "data": data})

    async def _transcribe(self, translates: bool, request: Request) -> Response:
        if not self._gate.has_key(request):
            raise HTTPException(401, "Incorrect API key. Send it as: Authorization: Bearer KEY")
        # An upload takes room on the disk, so it joins the queue before its body is read.
        with self._gate.place_in_queue():
            form = await form_of(request, files=1)
            try:
                return await while_connected(request, self._answer(form, translates))
            finally:
                await form.close()

    async def _answer(self, form: FormData, translates: bool) -> Response:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise UserError("file must be an uploaded recording, in a multipart form.")
        name, kind = self._model_named(form.get("model")), str(form.get("response_format") or "json")
        traits, granularities = self.models[name].traits, form.getlist(_GRANULARITIES)
        _check(form, kind, granularities, traits.has_times)
        if traits.target_lang and not translates:
            raise UserError(f"This model translates into {traits.target_lang}. Send to /v1/audio/translations.")
        target = (traits.target_lang or "en") if translates else None
        # A model that is not told the language has only one.
        language = str(form.get("language") or "") or None
        with tempfile.NamedTemporaryFile(prefix="sockeye-like-") as file:
            await asyncio.to_thread(shutil.copyfileobj, upload.file, file)
            file.flush()
            most = self._most_seconds + _SECONDS_OF_PADDING
            if (seconds := await asyncio.to_thread(self.models[name].seconds_of, file.name, most)) > most:
                raise HTTPException(413, f"The recording lasts more than {self._most_seconds:g} seconds.")
            direction = language if traits.takes_language else None, target
            pieces = math.ceil(seconds / _SECONDS_A_PIECE)
            (outcome,) = await self._batcher.submit((name, direction), [file.name], pieces)
        if outcome.problem:
            raise UserError(f"{str(outcome.problem).replace(file.name, 'The recording')}.")
        text, words = outcome.transcription.text, outcome.words
        if kind == "json":
            return JSONResponse({"text": text})
        if kind == "text":
            return PlainTextResponse(f"{text}\n")
        if words is None and (kind in subtitles.FORMATS or granularities):
            raise UserError("The recording has more text than this model can find times for.")
        if kind in subtitles.FORMATS:
            lines = subtitles.subtitle_lines(subtitles.cues_of(words or []), kind)
            return PlainTextResponse("".join(f"{line}\n" for line in lines))
        # OpenAI takes a code, but answers with a name.
        code = target or outcome.language or plain_code(language or "unknown")
        task = "translate" if target else "transcribe"
        answer = {"task": task, "language": Locale("en").languages.get(code, code).lower(), "duration": seconds}
        return JSONResponse(answer | {"text": text} | ({} if words is None else _times(words, granularities)))

    def _model_named(self, name: object) -> str:
        """Clients often send OpenAI's own names, so a lone model answers to any."""
        if name in self.models or len(self.models) == 1:
            return str(name) if name in self.models else next(iter(self.models))
        raise HTTPException(
            404, f"model must be one of this server's speech models: {', '.join(self.models) or 'none'}."
        )


def _check(form: FormData, kind: str, granularities: Sequence[object], has_times: bool) -> None:
    for field, value in form.multi_items():
        if field not in FIELDS and str(value).lower() not in _NEUTRAL:
            raise UserError(f"This server does not support {field[:40]}. Leave it out.")
    if kind not in FORMATS:
        raise UserError(f"response_format must be one of {', '.join(FORMATS)}.")
    if any(unit not in ("word", "segment") for unit in granularities) or (granularities and kind != "verbose_json"):
        raise UserError("timestamp_granularities takes word and segment, and needs the response_format verbose_json.")
    if not has_times and (granularities or kind in subtitles.FORMATS):
        raise UserError("This model gives no times, which an attention model has only beside CTC.")


def _times(words: Sequence[Word], granularities: Sequence[object]) -> dict[str, Any]:
    times: dict[str, Any] = {}
    if "word" in granularities:
        times["words"] = [{"word": word.text, "start": word.start, "end": word.end} for word in words]
    if "segment" in granularities or not granularities:
        times["segments"] = [_segment(number, cue) for number, cue in enumerate(subtitles.cues_of(words))]
    return times


def _segment(number: int, words: Sequence[Word]) -> dict[str, Any]:
    """One segment of verbose_json. The API requires Whisper's fields, which are empty where they mean nothing."""
    text = subtitles.joined(words)
    confidences = [max(_LEAST_CONFIDENCE, 1.0 if word.confidence is None else word.confidence) for word in words]
    return {
        "id": number,
        "start": words[0].start,
        "end": words[-1].end,
        "text": text,
        "avg_logprob": statistics.fmean(map(math.log, confidences)),
        "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
        **{"seek": 0, "tokens": [], "temperature": 0.0, "no_speech_prob": 0.0},
    }


def _error(status: int, message: str) -> object:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = "invalid_api_key" if status == 401 else None
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
