"""Two families that need neither transformers nor our layers. Importing this module adds no row to the table."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from sockeye_like.core.protocols import Loss, Start, TensorBatch
from sockeye_like.families.family import LoadOptions, pretrained_files
from sockeye_like.families.speech.batches import SampleLoader, SampleTask
from sockeye_like.families.speech.ctc import CtcRecognizer
from sockeye_like.families.speech.family import SpeechBuilder, SpeechFamily, SpeechModelToTrain
from sockeye_like.families.table import Row
from sockeye_like.families.text.collators import NativeCollator
from sockeye_like.families.text.family import TextBuilder, TextConfig, TextFamily, TextModelToTrain
from sockeye_like.families.text.model import PlainShape
from sockeye_like.losses.ctc import ctc_loss
from sockeye_like.storage.weights import load_weights
from sockeye_like.tokenizers.splitters import Pretokenized
from sockeye_like.tokenizers.tokenizer import Frame, Tokenizers
from sockeye_like.tokenizers.units import Units
from sockeye_like.tokenizers.vocabulary import RESERVED, Vocabulary

ROWS = {
    "toy-text": Row("text", f"{__name__}:WordForWord"),
    "toy-speech": Row("speech", f"{__name__}:Spectral"),
}
RATE, HOP, WIDTH = 8000, 160, 16


def publish(folder, model_type, tokens, network):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "tokens": tokens}))
    torch.save(network(len(RESERVED) + len(tokens)).state_dict(), folder / "pytorch_model.bin")
    return folder


def _vocabulary(source):
    return Vocabulary([*RESERVED, *json.loads((source.published_folder / "config.json").read_text())["tokens"]])


def _with_weights(network, source, checkpoint):
    path = source.foreign_weights() / "pytorch_model.bin" if source.is_published else source.params_path(checkpoint)
    network.load_state_dict(load_weights(path))
    return network.eval()


def _files(task, parent, content):
    published = {"config.json": (parent.source.published_folder / "config.json").read_bytes()}
    return pretrained_files(task, parent.origin, content, published)


class WordNetwork(nn.Module):
    """Each target position sees only the source word in the same place."""

    factor_outputs = ()

    def __init__(self, tokens):
        super().__init__()
        self.embedding, self.output = nn.Embedding(tokens, WIDTH), nn.Linear(WIDTH, tokens)

    def forward(self, source, target):
        return (self.embedding(nn.functional.pad(source[:, :, 0], (0, target.size(1) - source.size(1)))),)

    def cached_decoder(self):
        def start(source):
            state = SimpleNamespace(left=source[:, :, 0])

            def step(_):
                first, state.left = state.left[:, 0], nn.functional.pad(state.left[:, 1:], (0, 1))
                return self.embedding(first)

            return SimpleNamespace(step=step, select=lambda rows, _: setattr(state, "left", state.left[list(rows)]))

        return start


class WordForWord(TextFamily):
    def __init__(self, source, options):
        super().__init__(source, options)
        self.tokenizers = Tokenizers.of(Pretokenized(), [[_vocabulary(source)]] * 2)
        self.config = TextConfig(PlainShape((20, 20), (20, 20)), (1.0, 0.1))
        self.collator, special = NativeCollator.of(self.tokenizers, False), self.tokenizers.target.special
        self.frame = Frame((), (), (special.start,), (special.end,))

    @classmethod
    def builder(cls, settings, parent):
        start = cls(parent.source, LoadOptions())

        def build(_):
            return TextModelToTrain(
                model=start.model.train(),
                config=start.config,
                collator=start.collator,
                files=_files("translation", parent, {"max_seq_len": [20, 20]}),
                start=Start(is_seeded=False),
                output_layers=[start.model.output],
                untraceable="it pads by its input's width",
            )

        return TextBuilder(build, start.tokenizers)

    def load(self):
        return _with_weights(WordNetwork(len(self.tokenizers.target.vocabulary)), self.source, self.options.checkpoint)


def spectral_network(classes):
    layers = nn.Conv1d(HOP // 2 + 1, 32, 3, padding=1), nn.GELU(), nn.Conv1d(32, 48, 13, padding=12, dilation=2)
    return nn.Sequential(*layers, nn.GELU(), nn.Conv1d(48, classes, 1))


class Spectral(SpeechFamily):
    """CTC on each frame's spectrum."""

    def __init__(self, source, options):
        super().__init__(source, options)
        self.sample_rate, self.units = RATE, Units("word", Pretokenized(), _vocabulary(source))

    @classmethod
    def builder(cls, settings, parent):
        family = cls(parent.source, LoadOptions())
        recognizer = family.load()
        task = SpectralTask(recognizer.model)

        def build(data):
            return SpeechModelToTrain(
                task=task,
                training=SampleLoader(data.training, task, settings, data.noises),
                validation=SampleLoader(data.validation, task, settings),
                recognizer=recognizer,
                files=_files("speech", parent, {}),
                start=Start(is_seeded=False),
                output_layers=[],
            )

        return SpeechBuilder(build, family)

    def load(self):
        network = _with_weights(spectral_network(len(self.units.vocabulary)), self.source, self.options.checkpoint)
        return SpectralRecognizer(network, self.units, RATE, HOP)


def _spectra(samples):
    frames = samples[: len(samples) // HOP * HOP].reshape(-1, HOP)
    return np.log1p(np.abs(np.fft.rfft(frames))).astype(np.float32)


class SpectralRecognizer(CtcRecognizer):
    def input_of(self, samples):
        return _spectra(samples)

    def posteriors(self, inputs):
        return [self.model(torch.tensor(spectra).T).T.log_softmax(1) for spectra in inputs]


class SpectralTask(SampleTask):
    def __init__(self, model):
        self.model = model

    def collate(self, clips, width):
        sides = [torch.tensor(_spectra(clip.samples)) for clip in clips], [torch.tensor(clip.ids) for clip in clips]
        padded = (nn.utils.rnn.pad_sequence(rows, batch_first=True) for rows in sides)
        return _Batch(*padded, *(torch.tensor(list(map(len, rows))) for rows in sides))

    def inputs(self, batch, training):
        return (batch.spectra.mT,)

    def loss(self, outputs, batch):
        total = ctc_loss(outputs.mT, batch.frames, batch.labels, batch.counts)
        return Loss(total, int(batch.counts.sum()) + len(batch.counts), total.detach())


@dataclass(frozen=True)
class _Batch(TensorBatch):
    spectra: torch.Tensor
    labels: torch.Tensor
    frames: torch.Tensor
    counts: torch.Tensor
