"""The rival that anyone could write: ``nn.Transformer`` with autocast and fused Adam, on batches that are ready."""

import itertools
import math
import random
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.meter import measuring
from benchmarks.gpu.speed import Preset
from benchmarks.gpu.tasks import usual_half
from sockeye_like.device import cuda

_PAD, _START, _END, _SPECIAL = 0, 1, 2, 8
_POSITIONS = 128


class _Model(nn.Module):
    def __init__(self, preset: Preset) -> None:
        super().__init__()
        layers, width, inner_width, heads, *_ = preset.shape.values()
        self.embedding = nn.Embedding(preset.corpus.vocabulary_size + _SPECIAL, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.positions = nn.Embedding(_POSITIONS, width)
        self.transformer = nn.Transformer(width, heads, layers, layers, inner_width, batch_first=True, norm_first=True)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        scale, is_padding = math.sqrt(self.embedding.embedding_dim), source == _PAD
        hidden = self.transformer(
            *(self.embedding(ids) * scale + self.positions.weight[: ids.size(1)] for ids in (source, target)),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(target.size(1), target.device),
            src_key_padding_mask=is_padding,
            memory_key_padding_mask=is_padding,
            tgt_is_causal=True,
        )
        return nn.functional.linear(hidden, self.embedding.weight)


def time_presets(bench: Bench) -> None:
    for name in ("base", "big"):
        preset = Preset.read(name, bench)
        # It gets our choice of attention kernels. cuDNN's would build a plan for nearly every batch.
        with (
            cuda.using(bench.device, tf32=True),
            measuring(bench, "plain_loop", preset.name, preset.operations_a_token) as updated,
        ):
            _train(bench, preset, updated)


def _train(bench: Bench, preset: Preset, updated: Callable[[float], None]) -> None:
    device, dtype = bench.device, getattr(torch, usual_half(bench).split()[0])
    model, batches = _Model(preset).to(device), itertools.cycle(_batches(preset, device))
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, (0.9, 0.98), fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    while True:
        own = list(itertools.islice(batches, preset.shape["update_interval"]))
        tokens = sum(count for _, _, count in own)
        for source, target, _ in own:
            with torch.autocast(device.type, dtype):
                logits, labels = model(source, target[:, :-1]).flatten(0, 1), target[:, 1:].flatten()
                loss = nn.functional.cross_entropy(
                    logits, labels, ignore_index=_PAD, reduction="sum", label_smoothing=0.1
                )
            scaler.scale(loss / tokens).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        updated(tokens)


def _batches(preset: Preset, device: torch.device) -> list[tuple[Tensor, Tensor, int]]:
    """Sources, targets and the number of labels, from pairs of like length."""
    pairs = sorted(zip(preset.corpus.sources, preset.corpus.targets, strict=True), key=lambda pair: max(map(len, pair)))
    labels = itertools.accumulate(len(target) + 1 for _, target in pairs)
    batches = []
    for _, group in itertools.groupby(
        zip(labels, pairs, strict=True), lambda one: one[0] // preset.shape["batch_size"]
    ):
        own = [pair for _, pair in group]
        sources = [torch.tensor([*source + _SPECIAL, _END]) for source, _ in own]
        targets = [torch.tensor([_START, *target + _SPECIAL, _END]) for _, target in own]
        source, target = (nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device) for rows in (sources, targets))
        batches.append((source, target, sum(len(row) - 1 for row in targets)))
    random.Random(0).shuffle(batches)
    return batches
