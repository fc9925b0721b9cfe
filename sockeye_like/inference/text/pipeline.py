"""Lines as people write them, translated: the one path of the command, of Python and of the server."""

import dataclasses
import logging
import secrets
from collections.abc import Callable, Sequence

from sockeye_like.core.errors import LinesFailed, UserError
from sockeye_like.core.results import Translation
from sockeye_like.inference.options import SearchOptions
from sockeye_like.inference.text.drafts import Drafter
from sockeye_like.inference.text.glossary import Glossary
from sockeye_like.inference.text.messages import with_their_branches
from sockeye_like.inference.text.requests import Request
from sockeye_like.inference.text.retrying import Retrier
from sockeye_like.inference.text.segmenting import Segmenter
from sockeye_like.inference.text.translator import Translator, no_translation
from sockeye_like.metrics.checks import FaultCounts
from sockeye_like.storage.lines import LineCount
from sockeye_like.tokenizers.markup import parse
from sockeye_like.tokenizers.spans import blanked
from sockeye_like.tokenizers.unknown import UnknownTokens

logger = logging.getLogger(__name__)

_NO_GLOSSARY = "A language model has no source, so it takes no glossary."


class Pipeline:
    def __init__(
        self,
        translator: Translator,
        options: SearchOptions,
        glossary: Glossary | None = None,
        encoding: str = "utf-8",
        at_each_step: Callable[[], None] = lambda: None,
    ) -> None:
        """`encoding` is that of the options' glossary, which `glossary` replaces."""
        text, traits, shape, self._translator = options.text, translator.traits, translator.shape, translator
        if text.glossary and not glossary:
            glossary = Glossary.read(text.glossary, encoding, traits.direction)
        if glossary and not shape.has_source:
            raise UserError(_NO_GLOSSARY)
        if text.retry and (any(shape.factors) or not (shape.has_source and traits.is_translation)):
            raise UserError("--retry is for translation models without factors.")
        if not translator.engine.can_select and (flags := options.changed("nvs_thresh")):
            logger.info("%s: no effect without vocabulary selection, which needs the torch engine.", *flags)
        # A sentence that is translated twice gets the same random numbers.
        if options.seed is None:
            options = dataclasses.replace(options, seed=0 if options.mbr else secrets.randbits(64))
        segmenter = Segmenter(translator, text, glossary)
        retries = (translator.translates_raw_text and options.sample is None) if text.retry is None else text.retry
        self._retrier = Retrier(segmenter, Drafter(translator, options, segmenter.protects, at_each_step), retries)
        self.protects = segmenter.protects
        self._unknown, self._faults, self._fenced = UnknownTokens(), FaultCounts(), LineCount()

    def translate(
        self, requests: Sequence[Request], after_each_batch: Callable[[float], object] = lambda _: None
    ) -> list[list[Translation]]:
        """The best translations of each parsed request. If some have none, `LinesFailed` holds the others."""
        if not self._retrier.can_constrain and any(request.constraints or request.avoid for request in requests):
            raise UserError(
                '"constraints" and "avoid" cannot be used with --sample or --mbr, or with --engine ctranslate2.'
            )
        if not self._translator.shape.has_source and any(request.glossary for request in requests):
            raise UserError(_NO_GLOSSARY)
        if self.protects:
            outcomes = with_their_branches(requests, self._retrier, after_each_batch)
        else:
            outcomes = self._retrier.translate(requests, after_each_batch)
        blank = no_translation(self._translator.shape)
        results = [[blank] if isinstance(outcome, UserError) else list(outcome) for outcome in outcomes]
        for request, (best, *_) in zip(requests, results, strict=True):
            self._faults.add(request.line, best.faults)
            if request.is_code and self.protects:
                self._fenced.add(request.line)
        self._translator.count_unknown(map(self._without_markup, requests), self._unknown)
        if causes := {index: str(outcome) for index, outcome in enumerate(outcomes) if isinstance(outcome, UserError)}:
            raise LinesFailed(results, causes)
        return results

    def report(self, title: str) -> None:
        """Warn of what was wrong with all the lines so far."""
        self._unknown.report(title)
        if self._fenced.count:
            # A stray fence would leave the rest of a file untranslated.
            logger.warning("%s: %s. They are copied.", title, self._fenced.describe("in blocks of code"))
        if self._faults.lines:
            logger.warning("%s: some translations fail a check: %s.", title, self._faults)

    def _without_markup(self, request: Request) -> Request:
        if not self.protects:
            return request
        prose = "" if request.is_code else blanked(request.text, parse(request.text, request.is_html), lambda _: " ")
        return dataclasses.replace(request, text=self._translator.alphabet.plainer(prose))
