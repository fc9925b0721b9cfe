"""Searching and scoring through CTranslate2, on a model that is converted as it is loaded."""

import contextlib
import itertools
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.models.convert.ctranslate2 import import_ctranslate2, positions_of, write_ctranslate2
from sockeye_like.search.beam import Goal, Search
from sockeye_like.search.scoring import Hypothesis
from sockeye_like.tasks.translation.engine import Found, Line
from sockeye_like.tasks.translation.model_folder import StoredModel

#: The words of a line, since it has no factors
Ids = Sequence[int]


@contextlib.contextmanager
def _explaining_missing_cublas() -> Iterator[None]:
    """CTranslate2 loads cuBLAS at its first product on a GPU, and torch may have brought another major version."""
    try:
        yield
    except RuntimeError as error:
        missing = re.search(r"cublas(?:\.so\.|64_)(\d+)\S* is not found", str(error))
        if not missing:
            raise
        # NVIDIA's packages carry the version in their name only up to 12.
        package = f"nvidia-cublas-cu{missing[1]}" if int(missing[1]) <= 12 else f"'nvidia-cublas=={missing[1]}.*'"
        raise UserError(
            f"On a GPU, this CTranslate2 needs cuBLAS {missing[1]}, which it cannot load. Run pip install {package} "
            "and add the folder that holds its libraries to LD_LIBRARY_PATH. Or use --use-cpu or --engine torch."
        ) from error


class CTranslate2Engine:
    @_explaining_missing_cublas()
    def __init__(self, stored: StoredModel, dtype: str, device: torch.device) -> None:
        ctranslate2 = import_ctranslate2()
        if dtype not in ctranslate2.get_supported_compute_types(device.type):
            raise UserError(f"CTranslate2 cannot compute in {dtype} on this {device.type}. Use float32 or int8.")
        self._tokenizers = stored.tokenizers
        self._threads = torch.get_num_threads() if device.type == "cpu" else 1
        self._positions = positions_of(stored.model.shape)
        self._id_of = {token: index for index, token in enumerate(stored.tokenizers.target.vocabulary.tokens)}
        with tempfile.TemporaryDirectory(prefix="sockeye-like-") as folder:
            tokens = [side.vocabulary.tokens for side in stored.tokenizers]
            write_ctranslate2(stored.model, tokens, Path(folder), "float32")
            self._translator = ctranslate2.Translator(
                folder,
                device.type,
                device_index=device.index or 0,
                compute_type=dtype,
                # OpenMP threads of its own beside torch's make it ten times slower, so each thread takes whole lines.
                intra_threads=1,
                inter_threads=self._threads,
            )

    @_explaining_missing_cublas()
    def search(
        self, sources: Sequence[Line], goals: Sequence[Goal], search: Search, at_each_step: Callable[[], None]
    ) -> list[list[Found]]:
        _refuse_what_it_lacks(search)
        at_each_step()
        lines, share = [line[0] for line in sources], math.ceil(len(sources) / self._threads)
        started: list[Any] = []
        # It takes one length limit a call. Sources come sorted by length, so few calls are needed.
        for limit, group in itertools.groupby(zip(lines, goals, strict=True), key=lambda pair: pair[1].limit):
            group_lines, group_goals = zip(*group, strict=True)
            started += self._start(group_lines, group_goals, min(limit, self._positions), share, search)
        found = [
            [self._hypothesis(line, goal, *pair, search) for pair in zip(one.hypotheses, one.scores, strict=True)]
            for line, goal, one in zip(lines, goals, (future.result() for future in started), strict=True)
        ]
        return [[Found([one.tokens], [one.log_probability]) for one in own] for own in found]

    @_explaining_missing_cublas()
    def log_probabilities(self, sources: Sequence[Line], targets: Sequence[Line]) -> list[list[float]]:
        return [[value] for value in self._scores([line[0] for line in sources], [line[0] for line in targets])]

    def _scores(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        if max(map(len, [*sources, *targets])) >= self._positions:
            raise UserError(f"CTranslate2 scores lines of fewer than {self._positions} tokens. Use the torch engine.")
        results = self._translator.score_batch(
            list(map(self._tokenizers.source.vocabulary.decode, sources)),
            list(map(self._tokenizers.target.vocabulary.decode, targets)),
            max_input_length=0,
            max_batch_size=math.ceil(len(sources) / self._threads),
        )
        return [sum(result.log_probs) for result in results]

    def _start(self, sources: Sequence[Ids], goals: Sequence[Goal], limit: int, share: int, search: Search) -> Any:
        """A future for each line."""
        prefixes = [self._tokenizers.target.vocabulary.decode(goal.prefix) or None for goal in goals]
        return self._translator.translate_batch(
            list(map(self._tokenizers.source.vocabulary.decode, sources)),
            target_prefix=prefixes if any(prefixes) else None,
            beam_size=search.beam_size,
            num_hypotheses=search.nbest,
            length_penalty=search.penalties.alpha,
            disable_unk=self._tokenizers.target.special.unknown in search.banned,
            suppress_sequences=[
                [token]
                for token in self._tokenizers.target.vocabulary.decode(self._tokenizers.target.vocabulary.banned)
            ],
            max_input_length=0,
            max_decoding_length=limit,
            min_decoding_length=0,
            return_scores=True,
            max_batch_size=share,
            asynchronous=True,
        )

    def _hypothesis(self, source: Ids, goal: Goal, tokens: list[str], score: float, search: Search) -> Hypothesis:
        ids = [self._id_of[token] for token in tokens]
        limit = min(goal.limit, self._positions)
        if len(ids) == limit or goal.prefix:
            # It charges nothing for a prefix, and lets a hypothesis run out without an end symbol.
            return Hypothesis(ids[: limit - 1], self._scores([source], [ids[: limit - 1]])[0])
        # The caller will apply the length penalty.
        return Hypothesis(ids, score * (len(ids) + 1) ** search.penalties.alpha)


def _refuse_what_it_lacks(search: Search) -> None:
    asked = {
        "--sample": search.sampling,
        "--length-penalty-beta": search.penalties.beta,
        "--brevity-penalty-type": search.penalties.brevity_weight,
        "--beam-search-stop first": search.stop_at_first,
    }
    if flags := [flag for flag, value in asked.items() if value]:
        raise UserError(f"{' and '.join(flags)} cannot be used with --engine ctranslate2. Use the torch engine.")
