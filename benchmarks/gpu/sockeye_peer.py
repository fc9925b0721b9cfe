"""Sockeye 3's training and decoding, with the shapes, batches and text of ours."""

import importlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.gpu.bench import Bench, Skip
from benchmarks.gpu.corpus import text_files
from benchmarks.gpu.decoding import BEAM_SIZE, output_length, time_decoder
from benchmarks.gpu.meter import measuring
from benchmarks.gpu.speed import Preset
from benchmarks.gpu.tasks import Settings
from sockeye_like.config.options import flag
from sockeye_like.device.torch_compat import has_jit_trace


def time_all(bench: Bench) -> None:
    if not has_jit_trace():
        with bench.case("Sockeye"):
            raise Skip("It needs torch.jit, which this torch no longer has.")
        return
    base, big = (Preset.read(name, bench) for name in ("base", "big"))
    _time_training(bench, base)
    _time_decoding(bench, base)
    _time_training(bench, big)


def _time_training(bench: Bench, preset: Preset) -> None:
    from sockeye.training import EarlyStoppingTrainer

    step, counts = EarlyStoppingTrainer._step, []
    with measuring(bench, "sockeye", preset.name, preset.operations_a_token) as updated:

        def reporting(trainer: Any, batch: Any) -> bool:
            counts.append(int(batch.labels["target_label"].count_nonzero()))
            if is_update := step(trainer, batch):
                updated(sum(counts))
                counts.clear()
            return bool(is_update)

        with mock.patch.object(EarlyStoppingTrainer, "_step", reporting):
            _train(bench, preset, 1000)


def _time_decoding(bench: Bench, preset: Preset) -> None:
    from sockeye.inference import Translator

    model, translate = _train(bench, preset, 1), Translator.translate

    def decode(lines: Sequence[str], batch_size: int, dtype: str) -> tuple[int, float]:
        rounds, text = [], bench.new_folder()

        def timed(*arguments: Any, **named: Any) -> Any:
            start = time.perf_counter()
            outputs = translate(*arguments, **named)
            rounds.append((sum(len(one.translation.split()) for one in outputs), time.perf_counter() - start))
            return outputs

        # The first round warms up.
        text.write_text("".join(f"{line}\n" for line in lines) * 2)
        files = {"models": model, "input": text, "output": bench.new_folder()}
        search = {"beam_size": BEAM_SIZE, "batch_size": batch_size, "max_output_length": output_length(bench)}
        with mock.patch.object(Translator, "translate", timed):
            _command(bench, "translate", files | search | {"chunk_size": len(lines), "dtype": dtype})
        return rounds[-1]

    time_decoder(bench, "sockeye", preset, decode)


def _train(bench: Bench, preset: Preset, updates: int) -> Path:
    settings = {
        "output": bench.new_folder(),
        "max_updates": updates,
        "checkpoint_interval": updates,
        "decode_and_evaluate": 0,
    }
    _command(
        bench, "train", text_files(preset.corpus.folder) | preset.shape | settings | {"amp": not bench.is_rehearsal}
    )
    return settings["output"]


def _command(bench: Bench, name: str, settings: Settings) -> None:
    settings = settings | {"use_cpu": bench.is_rehearsal, "quiet": True}
    words = [
        word for key, value in settings.items() if value is not False for word in (flag(key), value) if word is not True
    ]
    with mock.patch.object(sys, "argv", [name, *map(str, words)]):
        importlib.import_module(f"sockeye.{name}").main()
