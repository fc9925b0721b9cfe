"""The languages that a run tunes Whisper on, where the data does not name them or Whisper lacks them."""

import collections
import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.families.whisper.recognizer import WhisperRecognizer

logger = logging.getLogger(__name__)

_RECORDINGS_HEARD = 12
#: A manifest mixes languages if Whisper is so sure of another for so many of the recordings that it has heard.
_SURE_PROBABILITY, _LEAST_OF_ANOTHER = 0.9, 3


def chosen_languages(
    corpus: SpeechCorpus, known: Sequence[str], listener: WhisperRecognizer, extend: bool
) -> list[str]:
    """One for each group of a new run's corpus. `known` are those of the model, among which a blank one is found."""
    tokens, codes = listener.tokens, [group.language for group in corpus.groups]
    for number, group in enumerate(corpus.groups):
        if not group.language and sum(other.corpus == group.corpus for other in corpus.groups) > 1:
            raise UserError(
                "Some rows of the manifest have no language. Fill them in, or give theirs as --source-lang."
            )
        if not group.language:
            codes[number] = known[0] if len(known) == 1 else _detected(corpus, number, known, listener)
    for code in dict.fromkeys(codes):
        if (
            extend
            and code not in tokens.languages
            and (free := [name for name in tokens.languages if name not in codes])
        ):
            groups = [number for number, other in enumerate(codes) if other == code]
            lender = free[int(_heard(corpus, groups, free, listener).sum(0).argmax())]
            logger.info("Whisper lacks %s, which takes over the token of %s, the nearest in sound.", code, lender)
            tokens.lend(lender, code)
        tokens.language(code, " --extend-vocab adds it, and --source-lang names another." * bool(tokens.languages))
    return codes


def _detected(corpus: SpeechCorpus, group: int, known: Sequence[str], listener: WhisperRecognizer) -> str:
    heard = _heard(corpus, [group], known, listener)
    code, (probabilities, places) = known[int(heard.sum(0).argmax())], heard.softmax(1).max(1)
    sure = collections.Counter(known[place] for place in places[probabilities > _SURE_PROBABILITY].tolist())
    if others := [other for other, count in sure.items() if other != code and count >= _LEAST_OF_ANOTHER]:
        raise UserError(
            f"Whisper hears {code} and {' and '.join(others)} in one manifest. Add a column language, or give a "
            "manifest for each. If it is all one language, give --source-lang."
        )
    logger.info("Whisper hears the language %s in the data. --source-lang names another.", code)
    return code


def _heard(corpus: SpeechCorpus, groups: Sequence[int], codes: Sequence[str], listener: WhisperRecognizer) -> Tensor:
    """(recordings, codes) log-probabilities, for a sample of those groups."""
    rows = np.flatnonzero(np.isin(corpus.group_numbers, groups))
    # Even steps would fall in with a manifest whose languages take turns.
    rows = np.random.RandomState(0).permutation(rows)[:_RECORDINGS_HEARD]
    scores = [listener.language_scores(corpus.features_of(row), codes) for row in rows.tolist()]
    return torch.stack(scores) if scores else torch.zeros(0, len(codes))
