"""Fine-tuning Whisper or a model of the wav2vec2 family: which flags fit it, and the job."""

import dataclasses
import logging
import math

import numpy as np
import torch

from sockeye_like.config.options import options_of
from sockeye_like.core.protocols import Job
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.batch_loader import ShuffledBatchLoader, sorted_batches
from sockeye_like.families.hf.finetuning import UNTRACEABLE, refuse_flags, resumes_pretrained, set_dropout
from sockeye_like.families.hf.module import in_our_terms, use_fast_attention
from sockeye_like.families.hf.speech_folder import PretrainedSpeech
from sockeye_like.families.speech.options import RecognizerOptions, SpeechSettings
from sockeye_like.families.speech.waveforms import UsableSamples
from sockeye_like.families.warm_start import adapt, parameter_counts
from sockeye_like.families.wav2vec2.model import CtcModel, CtcTask, replace_output_layer
from sockeye_like.families.whisper.model import WhisperModel
from sockeye_like.families.whisper.recognizer import WhisperRecognizer
from sockeye_like.families.whisper.task import WhisperTask
from sockeye_like.nn.fast_paths import swap_for_training
from sockeye_like.tasks.speech.job import SpeechData, batch_terms
from sockeye_like.tokenizers.units import Units

logger = logging.getLogger(__name__)

_ONLY_OURS = (
    *options_of(RecognizerOptions),
    *("sample_rate", "num_mel_bins", "frequency_masks", "time_masks", "chunk_jitter", "teacher_model", "r_drop"),
)
_RECORDINGS_FOR_LANGUAGE = 5
#: The width of Whisper tiny and the rate that suits it. Wider models take less.
_WHISPER_WIDTH, _WHISPER_RATE = 384, 1e-4
_CTC_RATE, _LORA_RATE = 1e-4, 1e-3


class Tuning:
    """All that can be wrong with the model or the flags is refused when it is made, before any data is read."""

    def __init__(self, settings: SpeechSettings) -> None:
        self._settings, name = settings, str(settings.start.finetune)
        refuse_flags(settings, _ONLY_OURS, ("lhuc", "teacher_model"))
        own = PretrainedSpeech.open(settings.output) if resumes_pretrained(settings) else None
        # The hub may have changed or be out of reach, and the state will bring the weights.
        is_resumed = own is not None and (own.origin.name == name or bool(settings.start.substitute))
        parent = own if own and is_resumed else PretrainedSpeech.open(name)
        self.parent = parent.with_language(next(iter(settings.whisper.source_lang), own.language if own else None))
        description, is_ctc = parent.description, isinstance(parent.units, Units)
        idle = ["source_lang", "full_window_share", "label_smoothing_impl"] if is_ctc else ["extend_vocab"]
        idle += ["label_smoothing"] if is_ctc and settings.loss.label_smoothing else []
        for note in settings.without_effect(f"on a {description.config.model_type} model", *idle):
            logger.info("%s", note)
        self._files = description.files()
        set_dropout(description.config, settings, settings.recognizer.model)
        self._dtype = getattr(torch, settings.start.lora.lora_base_dtype)
        self._network = description.empty_network(self._dtype) if is_resumed else parent.network(self._dtype)
        self._old_tokens = parent.units.vocabulary.tokens if isinstance(parent.units, Units) and not is_resumed else ()
        commit = f", commit {parent.origin.revision}" if parent.origin.revision else ""
        self.identity = f"{type(self._network).__name__} of width {description.config.hidden_size}{commit}"
        if own:
            # The weights go back to the model that the run began from, whatever a resume names.
            self.parent = dataclasses.replace(self.parent, origin=own.origin)

    def job(self, data: SpeechData) -> Job:
        settings, batches, (tuned, task) = self._settings, self._settings.batches_in_use, self._task(data.corpora[0])
        model, units = task.model, tuned.units if isinstance(tuned.units, Units) else None
        # The alphabet's layer is small, and may be new.
        also_trained = list(model.output.parameters()) if units else []
        start = adapt(model, settings.start, [model.output], also_trained, in_our_terms)
        swap_for_training(model)
        training, validation = (UsableSamples(corpus, task, settings, data.noises) for corpus in data.corpora)
        remedy = "Check that the transcripts are those of the recordings, and cut long ones into segments."
        summary, warnings = data.report(settings, [training.dropped, validation.dropped], units, remedy)
        summary.append(f"Pretrained model: {tuned.origin.name}, {self.identity}")
        summary.append(f"Output units: {len(units.vocabulary):,} classes" if units else f"Language: {tuned.language}")
        decoder, (batch_line, batch_flag) = data.decoder(settings, tuned.recognizer(model)), batch_terms(settings)
        summary += [parameter_counts(model, in_our_terms), batch_line, *([decoder.describe()] if decoder else [])]
        model.train()
        return Job(
            task=task,
            batch_loader=ShuffledBatchLoader(
                training.lengths, training.load, batches, settings.seed, load_varied=training.load_varied
            ),
            validation=sorted_batches(validation.lengths, validation.load, batches),
            decoder=decoder,
            chance_perplexity=math.inf if units else tuned.description.config.vocab_size,
            files=tuned.files(self._files),
            summary=summary,
            batch_size=batches.batch_size,
            batch_size_setting=batch_flag,
            output_layers=[model.output],
            unit="labels",
            warnings=warnings,
            start=dataclasses.replace(start, learning_rate=self._learning_rate()),
            untraceable=UNTRACEABLE,
            may_skip_parameters=model.drops_layers,
        )

    def _task(self, training: SpeechCorpus) -> tuple[PretrainedSpeech, CtcTask | WhisperTask]:
        tuned, network, description = self.parent, self._network, self.parent.description
        if isinstance(tuned.units, Units):
            tuned = dataclasses.replace(tuned, units=training.units)
            old_rows = {token: row for row, token in enumerate(self._old_tokens)}
            replace_output_layer(network, old_rows, training.units.vocabulary.tokens)
            return tuned, CtcTask(CtcModel(network).computing_in(self._dtype), description)
        use_fast_attention(network)
        model, tokens = WhisperModel(network).computing_in(self._dtype), tuned.units
        if not tuned.language and tokens.languages:
            rows = np.unique(np.linspace(0, len(training.lines) - 1, _RECORDINGS_FOR_LANGUAGE).astype(int))
            detector = WhisperRecognizer(model, description, tokens, None)
            tuned = tuned.with_language(detector.detect_language([training.features_of(row) for row in rows]))
            logger.info("Whisper hears the language %s in the data. --source-lang names another.", tuned.language)
        tuned = tuned.with_language(tuned.language or "en")
        task = WhisperTask(model, description, tokens, tuned.language, self._settings, training)
        logger.info("Share of the batches in full windows: %g (--full-window-share)", task.window_share)
        return tuned, task

    def _learning_rate(self) -> float:
        if self._settings.start.lora.lora_rank:
            return _LORA_RATE
        if isinstance(self.parent.units, Units):
            return _CTC_RATE
        return float(f"{_WHISPER_RATE * min(1, _WHISPER_WIDTH / self.parent.description.config.d_model) ** 2:.1g}")
