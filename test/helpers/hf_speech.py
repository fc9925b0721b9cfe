"""Tiny Whisper and wav2vec2 models, with random weights and their real tokenizers and feature extractors."""

import shlex
from dataclasses import dataclass

import soundfile
import torch
import transformers as t

from sockeye_like.demos.speech import write_recordings
from test.helpers.hf_text import bpe, numbered
from test.helpers.runs import Run

RATE, WINDOW_SECONDS = 16_000, 4
#: The published order, in which the tokenizer counts on finding the languages
_SPECIAL = "endoftext startoftranscript en zh de translate transcribe startoflm startofprev nospeech notimestamps"
_WHISPER = {
    "d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "num_mel_bins": 16, "max_source_positions": 50 * WINDOW_SECONDS,
    "max_target_positions": 48, "init_std": 0.3,
}  # fmt: skip
_WAV2VEC2 = {
    "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24,
    "conv_dim": (8, 8, 8), "conv_stride": (10, 8, 4), "conv_kernel": (20, 8, 4), "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2, "initializer_range": 0.3, "mask_time_length": 3, "mask_time_prob": 0.2,
}  # fmt: skip
_STABLE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
LETTERS = "efghinorstuvwxz"


def _whisper(folder, is_multilingual=True):
    special, parts = [f"<|{name}|>" for name in _SPECIAL.split()], bpe([], True)
    parts["vocab"][special[0]] = len(parts["vocab"])
    tokenizer = t.WhisperTokenizer(**parts, pad_token=special[0], extra_special_tokens=special[1:])
    tokenizer.add_tokens([f"<|{step * 0.02:.2f}|>" for step in range(50 * WINDOW_SECONDS + 1)])
    ids = dict(zip(_SPECIAL.split(), tokenizer.convert_tokens_to_ids(special), strict=True))
    symbols = {f"{name}_token_id": ids["endoftext"] for name in ("pad", "bos", "eos")}
    symbols["decoder_start_token_id"] = ids["startoftranscript"]
    config = t.WhisperConfig(vocab_size=len(tokenizer), begin_suppress_tokens=None, **symbols, **_WHISPER)
    network = t.WhisperForConditionalGeneration(config)
    languages = {
        "lang_to_id": {f"<|{code}|>": ids[code] for code in ("en", "zh", "de")},
        "task_to_id": {task: ids[task] for task in ("transcribe", "translate")},
    }
    network.generation_config = t.GenerationConfig(
        is_multilingual=is_multilingual, no_timestamps_token_id=ids["notimestamps"], max_length=48,
        prev_sot_token_id=ids["startofprev"], alignment_heads=[[1, 0]], begin_suppress_tokens=[5, ids["endoftext"]],
        suppress_tokens=[1, 2, *range(ids["startoftranscript"], ids["notimestamps"] + 1)],
        **symbols, **(languages if is_multilingual else {}),
    )  # fmt: skip
    return network, tokenizer, t.WhisperFeatureExtractor(feature_size=16, chunk_length=WINDOW_SECONDS)


def _ctc(folder, config_class, settings, tokens=("<pad>", "<s>", "</s>", "<unk>", "|", *LETTERS), **symbols):
    extractor = t.Wav2Vec2FeatureExtractor(return_attention_mask=settings.get("feat_extract_norm") == "layer")
    if not tokens:
        return t.Wav2Vec2ForPreTraining(config_class(**_WAV2VEC2, codevector_dim=4, proj_codevector_dim=4)), extractor
    tokenizer = t.Wav2Vec2CTCTokenizer(numbered(folder / "vocab.json", tokens), **symbols)
    config = config_class(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **_WAV2VEC2, **settings)
    return t.AutoModelForCTC.from_config(config), tokenizer, extractor


FAMILIES = {
    "whisper": _whisper,
    "whisper-english": lambda folder: _whisper(folder, False),
    "wav2vec2": lambda folder: _ctc(folder, t.Wav2Vec2Config, {}),
    # As most tuned XLS-R models are: with a mask, and with the blank last
    "xls-r": lambda folder: _ctc(
        folder, t.Wav2Vec2Config, _STABLE, ("|", *LETTERS, "[UNK]", "[PAD]"), unk_token="[UNK]", pad_token="[PAD]"
    ),
    "hubert": lambda folder: _ctc(folder, t.HubertConfig, _STABLE),
    "wavlm": lambda folder: _ctc(folder, t.WavLMConfig, {}),
    "data2vec": lambda folder: _ctc(folder, t.Data2VecAudioConfig, _STABLE),
    "unispeech": lambda folder: _ctc(folder, t.UniSpeechConfig, {}),
    "conformer": lambda folder: _ctc(folder, t.Wav2Vec2ConformerConfig, _STABLE | {"conv_depthwise_kernel_size": 3}),
    "headless": lambda folder: _ctc(folder, t.Wav2Vec2Config, {}, ()),
}


def build(name, folder):
    folder.mkdir(parents=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for part in FAMILIES[name](folder):
            part.save_pretrained(folder)
    return folder


def write_corpus(folder, count=12):
    write_recordings(folder / "train.tsv", count, seed=0, rate=RATE)
    write_recordings(folder / "val.tsv", 3, seed=1, rate=RATE)
    return folder


def recordings(manifest):
    """The samples and the text of each."""
    rows = [line.split("\t") for line in manifest.read_text().splitlines()[1:]]
    return [(soundfile.read(manifest.parent / path, dtype="float32")[0], text) for path, text in rows]


@dataclass(frozen=True)
class SpeechTuning(Run):
    usual_flags = (
        "--task speech --batch-type sentence --batch-size 4 --initial-learning-rate 0.01 --decode-and-evaluate 0 "
        "--checkpoint-interval 2 --label-smoothing 0"
    )

    def words(self, flags=""):
        training = "" if "--prepared-data" in flags or "--manifest" in flags else f"--manifest {self.corpus}/train.tsv"
        validation = "" if "--validation-" in flags else f"--validation-manifest {self.corpus}/val.tsv"
        return shlex.split(f"{training} {validation} -o {self.folder} {self.usual_flags} {flags}")


class Oracle:
    """A folder as a user of transformers runs it, one recording at a time."""

    def __init__(self, folder, language=None, task="transcribe"):
        self.extractor = t.AutoFeatureExtractor.from_pretrained(folder)
        self.is_whisper = t.AutoConfig.from_pretrained(folder).is_encoder_decoder
        self._asked = {"language": language, "task": task} if language else {}
        self.tokenizer = t.AutoTokenizer.from_pretrained(folder, **self._asked)
        network = t.AutoModelForSpeechSeq2Seq if self.is_whisper else t.AutoModelForCTC
        self.network = network.from_pretrained(folder).eval()

    def inputs(self, samples):
        return self.extractor(samples, sampling_rate=RATE, return_tensors="pt")

    @torch.no_grad()
    def loss(self, samples, text):
        """Its sum, and the labels with the end."""
        if self.is_whisper:
            # The network adds the start symbol itself.
            labels = self.tokenizer(f" {text}").input_ids[1:]
            mean = self.network(**self.inputs(samples), labels=torch.tensor([labels])).loss.item()
            return mean * len(labels), len(labels)
        self.network.config.ctc_loss_reduction, labels = "sum", self.tokenizer(text).input_ids
        return self.network(**self.inputs(samples), labels=torch.tensor([labels])).loss.item(), len(labels) + 1

    @torch.no_grad()
    def greedy(self, samples):
        if not self.is_whisper:
            logits, tokenizer = self.network(**self.inputs(samples)).logits[0], self.tokenizer
            logits[:, [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id]] = -torch.inf
            ids = logits.argmax(1).unique_consecutive().tolist()
            spoken = [label for label in ids if label != self.tokenizer.pad_token_id]
            return " ".join(self.tokenizer.decode(spoken, group_tokens=False).split())
        times = range(self.network.generation_config.no_timestamps_token_id + 1, self.network.config.vocab_size)
        banned = [*self.network.generation_config.suppress_tokens, *times]
        (ids,) = self.network.generate(**self.inputs(samples), suppress_tokens=banned, **self._asked)
        return " ".join(self.tokenizer.decode(ids, skip_special_tokens=True).split())
