"""Searching and scoring through CTranslate2."""

import contextlib
import itertools
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import import_ctranslate2
from sockeye_like.families.text.family import TextFamily
from sockeye_like.inference.text.engine import EngineHypothesis, Line
from sockeye_like.inference.text.shortlists import Lexicon
from sockeye_like.search.beam import Search, SearchRequest
from sockeye_like.storage.model_dir import CTRANSLATE2_WEIGHTS

#: The ids of a line's words. This engine takes no factors.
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


def check_compute_type(dtype: str, device: torch.device) -> None:
    if dtype not in import_ctranslate2().get_supported_compute_types(device.type):
        raise UserError(f"CTranslate2 cannot compute in {dtype} on this {device.type}. Use float32 or int8.")


class CTranslate2Engine:
    can_constrain = can_select = False

    @_explaining_missing_cublas()
    def __init__(
        self, loaded: TextFamily, weights: Path, dtype: str, device: torch.device, lexicons: Mapping[str, Lexicon]
    ) -> None:
        """`weights` is the folder of the converted model. It takes one lexicon at most."""
        ctranslate2 = import_ctranslate2()
        check_compute_type(dtype, device)
        self._source, self._target = (side.vocabulary for side in loaded.tokenizers)
        self._frame, self._has_encoder, self._positions = loaded.frame, loaded.has_encoder, loaded.ctranslate2_positions
        self._threads = torch.get_num_threads() if device.type == "cpu" else 1
        self.device, self.weight_bytes = device, (weights / CTRANSLATE2_WEIGHTS).stat().st_size
        self.weight_bytes *= 4 if dtype == "int8" else 1
        self._id_of = {token: index for index, token in enumerate(self._target.tokens)}
        self.lexicons, shortlists = lexicons, [lexicon for lexicon in lexicons.values() if not lexicon.is_blocklist]
        self._blocked = [index for lexicon in lexicons.values() for index in lexicon.blocked]
        self._has_shortlist = bool(shortlists)
        if shortlists and not self._has_encoder:
            raise UserError("CTranslate2 takes a shortlist only for a model with an encoder. Use the torch engine.")
        with tempfile.TemporaryDirectory(prefix="sockeye-like-") as folder:
            # The model's files are linked, so that a shortlist can lie beside them.
            for pattern in (CTRANSLATE2_WEIGHTS, "config.json", "*vocabulary.*"):
                for path in weights.glob(pattern):
                    Path(folder, path.name).symlink_to(path.resolve())
            for shortlist in shortlists:
                shortlist.write_vocabulary_map(Path(folder))
            self._model = (ctranslate2.Translator if self._has_encoder else ctranslate2.Generator)(
                folder,
                device.type,
                device_index=device.index or 0,
                compute_type=dtype,
                # Its OpenMP threads beside torch's make it ten times slower, so each thread takes whole lines.
                intra_threads=1,
                inter_threads=self._threads,
            )

    def searches_at_once(self, batches: int, hypotheses: int) -> int:
        """CTranslate2 shares a batch out among its threads. A second batch keeps them busy as the first one ends."""
        return 2 if batches > 1 and self._threads > 1 else 1

    @_explaining_missing_cublas()
    def search(
        self,
        sources: Sequence[Line],
        requests: Sequence[SearchRequest],
        search: Search,
        at_each_step: Callable[[], None],
    ) -> list[list[EngineHypothesis]]:
        _refuse_what_it_lacks(search)
        at_each_step()
        lines, share = [line[0] for line in sources], math.ceil(len(sources) / self._threads)
        started: list[Any] = []
        # CTranslate2 takes one length limit a call. Sources come sorted by length, so few calls are needed.
        for _, group in itertools.groupby(zip(lines, requests, strict=True), key=self._what_a_call_shares):
            group_lines, group_requests = zip(*group, strict=True)
            started += self._start(group_lines, group_requests, share, search)
        futures = zip(lines, requests, started, strict=True)
        return [self._hypotheses(line, request, future.result(), search) for line, request, future in futures]

    def length_ratios(self, sources: Sequence[Line]) -> list[float]:
        raise UserError("--brevity-penalty-type cannot be used with --engine ctranslate2. Use the torch engine.")

    def log_probabilities(self, sources: Sequence[Line], targets: Sequence[Line]) -> list[list[float]]:
        return [[sum(scores)] for scores in self.token_log_probabilities(sources, targets)]

    @_explaining_missing_cublas()
    def token_log_probabilities(self, sources: Sequence[Line], targets: Sequence[Line]) -> list[list[float]]:
        return self._scores([line[0] for line in sources], [line[0] for line in targets])

    def peak_log_probabilities(
        self, sources: Sequence[Line], targets: Sequence[Line], tokens: Sequence[int]
    ) -> list[list[float]]:
        raise UserError("Constraints cannot be used with --engine ctranslate2. Use the torch engine.")

    def _what_a_call_shares(self, pair: tuple[Ids, SearchRequest]) -> tuple[int, int]:
        """A decoder-only model's limit counts from the end of the shortest prompt in the call."""
        source, request = pair
        return request.limit, 0 if self._has_encoder else len(source) + len(request.prefix)

    def _with_frame(self, source: Ids, target: Ids) -> tuple[list[str], list[str]]:
        """The encoder's tokens and the decoder's. An encoder-decoder adds its decoder's first token itself."""
        frame = self._frame
        encoded = self._source.decode([*frame.before_source, *source, *frame.after_source])
        given = self._target.decode([*frame.before_target, *target])
        return (encoded, given[1:]) if self._has_encoder else ([], encoded + given)

    def _scores(self, sources: Sequence[Ids], targets: Sequence[Ids], other_end: Ids = ()) -> list[list[float]]:
        if max(map(len, [*sources, *targets])) >= self._positions:
            raise UserError(f"CTranslate2 scores lines of fewer than {self._positions} tokens. Use the torch engine.")
        encoded, decoded = zip(*map(self._with_frame, sources, targets), strict=True)
        end = self._target.decode(other_end or self._frame.after_target[:1])
        inputs = (encoded, decoded) if self._has_encoder else ([line + end for line in decoded],)
        results = self._model.score_batch(
            *map(list, inputs), max_input_length=0, max_batch_size=math.ceil(len(sources) / self._threads)
        )
        return [result.log_probs[-len(target) - 1 :] for result, target in zip(results, targets, strict=True)]

    def _start(self, sources: Sequence[Ids], requests: Sequence[SearchRequest], share: int, search: Search) -> Any:
        """Start the search. Returns a future for each line."""
        encoded, given = zip(*map(self._with_frame, sources, (request.prefix for request in requests)), strict=True)
        limit, forced = min(requests[0].limit, self._positions), self._frame.before_target[1:]
        banned = [index for index in (*search.banned, *self._blocked) if index not in search.other_ends]
        shared = {
            "beam_size": search.beam_size,
            # Some may turn out to be the same.
            "num_hypotheses": search.beam_size if search.nbest > 1 else 1,
            "length_penalty": search.penalties.alpha,
            "suppress_sequences": [[self._target.tokens[index]] for index in banned],
            "end_token": [search.end, *search.other_ends],
            "return_scores": True,
            "max_batch_size": share,
            "asynchronous": True,
        }
        if not self._has_encoder:
            most = limit - len(requests[0].prefix)
            return self._model.generate_batch(list(given), max_length=most, include_prompt_in_result=False, **shared)
        return self._model.translate_batch(
            list(encoded),
            target_prefix=[prefix or None for prefix in given] if any(given) else None,
            max_input_length=0,
            max_decoding_length=limit + len(forced),
            min_decoding_length=0,
            use_vmap=self._has_shortlist,
            **shared,
        )

    def _hypotheses(self, source: Ids, request: SearchRequest, result: Any, search: Search) -> list[EngineHypothesis]:
        forced, limit = len(self._frame.before_target) - 1, min(request.limit, self._positions)
        outputs, hypotheses = result.hypotheses if self._has_encoder else result.sequences, list[EngineHypothesis]()
        for tokens, score in zip(outputs, result.scores, strict=True):
            ids = [self._id_of[token] for token in tokens]
            ids = ids[forced:] if self._has_encoder else [*request.prefix, *ids]
            # Those that ran out may differ only in the token that is cut off.
            if any(earlier.line == [ids[: limit - 1]] for earlier in hypotheses):
                continue
            if len(ids) >= limit or request.prefix:
                # CTranslate2 charges nothing for a prefix, and lets a hypothesis run out without an end symbol.
                ids = ids[: limit - 1]
                ends = [(), *([other] for other in search.other_ends)]
                log_probability = max(sum(self._scores([source], [ids], end)[0]) for end in ends)
            else:
                # Undo CTranslate2's length penalty, since the caller applies ours.
                log_probability = score * (forced + len(ids) + 1) ** search.penalties.alpha
            hypotheses.append(EngineHypothesis([ids], [log_probability]))
        return hypotheses[: search.nbest]


def _refuse_what_it_lacks(search: Search) -> None:
    asked = {
        "--mbr" if search.sampling and search.sampling.epsilon else "--sample": search.sampling,
        "--length-penalty-beta": search.penalties.beta,
        "--brevity-penalty-type": search.penalties.brevity_weight,
        "--beam-search-stop first": search.stop_at_first,
    }
    if flags := [flag for flag, value in asked.items() if value]:
        raise UserError(f"{' and '.join(flags)} cannot be used with --engine ctranslate2. Use the torch engine.")
