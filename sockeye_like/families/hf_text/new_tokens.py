"""The embeddings of the characters that fine-tuning adds, and which of those it sees too seldom to learn."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from sockeye_like.data.text.prepared import PreparedCorpus
from sockeye_like.families.hf.assets import resize
from sockeye_like.tokenizers.alphabet import lookalike

#: Unicode has no decomposition for these.
_SIMILAR = str.maketrans("œŒæÆøØłŁđĐðÐþÞßı`{}<>~^\\|。、", "oOaAoOlLdDdDtTsi'()()-*//.,")
#: Where a model has learned to write its unknown token for a character, the new row has so much of that token's,
#: and so much of a similar character's. Chosen by t5-small's log-probabilities before any update.
_OF_UNKNOWN, _OF_SIMILAR = 0.8, 0.35
#: Relative to the rows' spread. It tells two characters apart that are similar to the same one.
_NOISE = 0.1
_LEAST_OCCURRENCES = 10
#: The row of a rare character is so much weaker, or the model would write it in the place of a common one.
_IF_RARE = 0.7


@torch.no_grad()
def grow(
    network: Any, prepared: PreparedCorpus, unknown: int | None, changed: Sequence[str]
) -> list[torch.nn.Parameter]:
    """Gives the network a row for each token of the corpus that it lacks, and returns the matrices that have grown.

    `unknown` is the token that the model writes for a character that it lacks, if it has learned to. For those that
    its tokenizer has `changed`, it writes the similar one.
    """
    old, tokens = network.get_input_embeddings().num_embeddings, prepared.tokenizers.target.vocabulary.tokens
    if len(tokens) == old:
        return []
    resize(network, len(tokens))
    matrices = list(
        dict.fromkeys(layer.weight for layer in (network.get_input_embeddings(), network.get_output_embeddings()))
    )
    known = {token: index for index, token in enumerate(tokens[:old]) if len(token) == 1}
    counts = prepared.corpus.target.frequencies(len(tokens))
    occurrences = Counter[str]()
    for index in counts.nonzero()[0].tolist():
        occurrences.update(dict.fromkeys(tokens[index].lower(), int(counts[index])))
    for matrix in (matrix for matrix in matrices if not matrix.is_meta):
        spread, mean = torch.std_mean(matrix[:old].float(), 0)
        # A language's token, or a spare one, is never likelier than the others are on the whole.
        matrix[old:] = mean
        for index, token in enumerate(tokens[old:], old):
            if len(token) == 1 and known:
                similar = known[_similar(token, list(known))]
                row, share = matrix[similar].float() - mean, counts[index] / max(1, counts[index] + counts[similar])
                if unknown is not None and token not in changed:
                    row = _OF_UNKNOWN * (matrix[unknown] - mean) + _OF_SIMILAR * row
                    # A sign is learned by copying it, and must not be written in the place of a letter. A letter counts
                    # in either case: were Ö weaker than Ä for being rarer, the model would write Ä for both.
                    share = min(1, occurrences[token.lower()] / _LEAST_OCCURRENCES) * token.isalpha()
                noise = torch.randn(len(row), generator=torch.Generator().manual_seed(ord(token)))
                matrix[index] = mean + float(_IF_RARE + (1 - _IF_RARE) * share) * row + _NOISE * spread * noise
                if (bias := getattr(network, "final_logits_bias", None)) is not None:
                    bias[0, index] = bias[0, similar]
    return matrices


def seldom_read(prepared: PreparedCorpus, old_rows: int, of_parent: str) -> str:
    """The added characters that the sources hardly have. The model can write them, but they are safer copied."""
    tokens = prepared.tokenizers.source.vocabulary.tokens
    new = [
        (index, token)
        for index, token in enumerate(tokens)
        if len(token) == 1 and (index >= old_rows or token in of_parent)
    ]
    counts = prepared.corpus.source.frequencies(len(tokens)) if new and prepared.info.statistics.tokens[0] else None
    return "".join(token for index, token in new if counts is not None and counts[index] < _LEAST_OCCURRENCES)


def _similar(character: str, known: Sequence[str]) -> str:
    """The other case or the plain form, or else the nearest in Unicode, which is mostly of the same script."""
    plain = unicodedata.normalize("NFKD", lookalike(character) or character)[0].translate(_SIMILAR)
    found = [other for other in (character.swapcase(), plain) if other in known]
    return found[0] if found else min(known, key=lambda other: abs(ord(other) - ord(character)))
