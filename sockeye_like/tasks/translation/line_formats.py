"""What a line of translate's input and output looks like."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sockeye_like.data.text import is_blank, split_tokens
from sockeye_like.results import Translation
from sockeye_like.tasks.translation.translator import Request

_FIELDS = {
    "text": str,
    "source_prefix": str,
    "target_prefix": str,
    "keep_target_prefix": bool,
    "use_target_prefix_all_chunks": bool,
}
_UNSUPPORTED = ("factors", "source_prefix_factors", "target_prefix_factors", "restrict_lexicon", "constraints", "avoid")


@dataclass(frozen=True)
class InputLine:
    request: Request
    #: The line's own JSON object, which JSON output repeats
    given: dict[str, Any] = field(default_factory=dict)
    #: Why it could not be understood. It then counts as blank, so that the output stays aligned.
    fault: str | None = None


def parse_line(text: str, line: int, as_json: bool) -> InputLine:
    if not as_json or is_blank(text):
        return InputLine(Request(text, line))
    try:
        given = json.loads(text)
        # An escape can spell half of a surrogate pair, which is no text.
        json.dumps(given, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        return InputLine(Request("", line), fault=f"not valid JSON ({error})")
    if fault := _fault(given):
        return InputLine(Request("", line), fault=fault)
    return InputLine(Request(line=line, **{key: given[key] for key in _FIELDS if given.get(key) is not None}), given)


def _fault(given: Any) -> str | None:
    if not isinstance(given, dict) or given.get("text") is None:
        return 'not a JSON object with a "text"'
    for key, kind in _FIELDS.items():
        if not isinstance(given.get(key), kind | None):
            return f'"{key}" must be {"a string" if kind is str else "true or false"}'
    return next((f'"{key}" is not supported' for key in _UNSUPPORTED if given.get(key)), None)


def format_line(
    output_type: str, line: InputLine, translations: Sequence[Translation], nbest: int, seconds: float
) -> str:
    best = translations[0]
    if output_type == "json":
        content = line.given | {"sentence_id": line.request.line, "translation": best.text, "score": _number(best)}
        if nbest > 1:
            # Sockeye's layout: a list of scores for each translation, with room for its factors.
            content["translations"] = [translation.text for translation in translations]
            content["scores"] = [[_number(translation)] for translation in translations]
        return json.dumps(content | ({"error": line.fault} if line.fault else {}), sort_keys=True)
    if output_type == "benchmark":
        words = split_tokens(line.request.text)
        return (
            f"input={' '.join(words)}\toutput={best.text}\tinput_tokens={len(words)}\t"
            f"output_tokens={len(best.tokens)}\ttranslation_time={seconds:.4f}"
        )
    score = f"{best.score:.6f}"
    return {"score": score, "translation_with_score": f"{score}\t{best.text}"}.get(output_type, best.text)


def _number(translation: Translation) -> float | None:
    return translation.score if math.isfinite(translation.score) else None
