"""Writing a pretrained model's tokenizer for other programs, with the tokens that fine-tuning has added."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from sentencepiece import sentencepiece_model_pb2

from sockeye_like.models.pretrained.description import quiet


def write_tokenizer(
    tokenizer: Any,
    tokens: Sequence[str],
    old_rows: int,
    languages: Sequence[str],
    settings: Mapping[str, Any],
    folder: Path,
) -> Any:
    """`tokens` past `old_rows` are new, and of those `languages` are special. Returns the tokenizer as it loads.

    `settings` go into its configuration. Characters go into the subword model itself. As added tokens they would
    end a word wherever they stand.
    """
    with quiet():
        tokenizer.save_pretrained(folder)
        # Our search's output is not tidied either, and French would lose the space before its question marks.
        _edit(folder / "tokenizer_config.json", clean_up_tokenization_spaces=False)
        if len(tokens) > old_rows:
            if tokenizer.is_fast:
                _extend_tokenizer_json(folder / "tokenizer.json", tokens)
            else:
                _extend_subword_models(tokenizer, tokens, old_rows, folder)
        written = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if languages and tokenizer.is_fast:
            written.add_special_tokens({"extra_special_tokens": list(languages)}, replace_extra_special_tokens=False)
            written.save_pretrained(folder)
        if tokenizer.is_fast or not languages:
            _edit(folder / "tokenizer_config.json", **settings)
    return written


def _edit(path: Path, /, **changes: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes, ensure_ascii=False, indent=1), "utf-8")


def _extend_tokenizer_json(path: Path, tokens: Sequence[str]) -> None:
    """Ids run without a gap, so the special tokens and the fillers after the old pieces become pieces too."""
    model = json.loads(path.read_bytes())["model"]
    if model["type"] == "Unigram":
        least = min(score for _, score in model["vocab"])
        model["vocab"] += [[token, least] for token in tokens[len(model["vocab"]) :]]
    else:
        model["vocab"] = {token: index for index, token in enumerate(tokens)}
    _edit(path, model=model)


def _extend_subword_models(tokenizer: Any, tokens: Sequence[str], old_rows: int, folder: Path) -> None:
    for path in (folder / name for key, name in tokenizer.vocab_files_names.items() if "spm" in key):
        model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
        known, least = {one.piece for one in model.pieces}, min(one.score for one in model.pieces)
        for token in tokens[old_rows:]:
            if len(token) == 1 and token not in known:
                model.pieces.add(piece=token, score=least)
        path.write_bytes(model.SerializeToString())
    # M2M100's tokenizer counts its languages on from the end of this file.
    if not hasattr(tokenizer, "lang_token_to_id"):
        _edit(folder / "vocab.json", **{token: index for index, token in enumerate(tokens)})
