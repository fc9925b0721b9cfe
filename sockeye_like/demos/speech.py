"""Recognizing sung digits."""

import shlex
import sys
from pathlib import Path

from sockeye_like.api.load import load
from sockeye_like.api.train import TrainConfig, train
from sockeye_like.demos.options import writing_corpus
from sockeye_like.demos.tone_words import write_recordings
from sockeye_like.metrics.scores import corpus_metrics

_SHOWN = 6


def show(folder: Path, updates: int) -> None:
    training, validation, unseen = (folder / f"tunes-{part}.tsv" for part in ("train", "val", "unseen"))
    with writing_corpus(folder) as staging:
        write_recordings(staging / training.name, 600, seed=0)
        write_recordings(staging / validation.name, 50, seed=1)
        references = write_recordings(staging / unseen.name, 100, seed=2)
    model = folder / "tunes.model"
    train(
        TrainConfig(
            task="speech",
            manifest=str(training),
            validation_manifest=str(validation),
            output=str(model),
            overwrite_output=True,
            units="word",
            num_mel_bins=24,
            encoder="conformer",
            subsampling_channels=16,
            num_layers=(2, 2),
            transformer_model_size=(48, 48),
            transformer_attention_heads=(2, 2),
            transformer_feed_forward_num_hidden=(96, 96),
            batch_frames=2000,
            initial_learning_rate=0.005,
            learning_rate_scheduler_type="linear-decay",
            learning_rate_warmup=50,
            gradient_clipping_type="norm",
            max_updates=updates,
            checkpoint_interval=max(1, updates // 5),
        )
    )
    found = load(model).transcriptions(unseen)
    print("\nRecordings that the model has never heard, in which each digit is a tune of two notes:\n")
    for number, (one, reference) in enumerate(zip(found[:_SHOWN], references, strict=False)):
        words = "  ".join(f"{word.text} ({word.start:.2f} s)" for word in one.words or ())
        print(f"  {number}.wav  {words}" + (f"  (should be: {reference})" if one.text != reference else ""))
    errors = corpus_metrics("none")["wer"]([one.text for one in found], references)
    print(f"\nScore: {errors:.1f}% word errors on {len(found)} recordings\nPlot:  {model / 'training.png'}")
    example = unseen.with_suffix("") / "0.wav"
    print("Try:  ", shlex.join([sys.executable, "-m", "sockeye_like.transcribe", "-q", "-m", str(model), str(example)]))
