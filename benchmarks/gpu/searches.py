"""Each search on the device against the same search on the CPU."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.bench import Bench, Skip, require_at_most
from benchmarks.gpu.corpus import Corpus, text_files
from benchmarks.gpu.runner import missing_libraries
from benchmarks.gpu.tasks import SAMPLE_RATE, Settings, tasks_of
from sockeye_like import Model, lexicon, load
from sockeye_like.demos.speech import sing
from sockeye_like.device import cuda

#: Texts with their scores
Outputs = Sequence[tuple[str, float]]

#: How far a score may be off. Near a tie, another text may win.
_LIMITS = {None: 1e-3, "float16": 0.02, "bfloat16": 0.1}
_LEAST_ACCURACY, _MOST_OTHER_TEXTS = 90, 0.1
_LEARNING = {
    "optimizer": "muon",
    "initial_learning_rate": 0.01,
    "learning_rate_scheduler_type": "linear-decay",
    "learning_rate_warmup": 30,
    "gradient_clipping_type": "norm",
}


def check(bench: Bench, group: str) -> None:
    {"text": _text, "pretrained": _pretrained}.get(group, _speech)(bench, group)


def _text(bench: Bench, group: str) -> None:
    corpus = Corpus.write(bench.new_folder(), 3000, vocabulary_size=12, mean_length=3, mismatch=0)
    files, lines, targets = text_files(corpus.folder), corpus.lines("val.src"), corpus.lines("val.trg")
    translation, _, language_model, _ = tasks_of(group, bench)
    model, lm, shortlist = (bench.new_folder() for _ in range(3))
    with bench.case("a model learns its task with --amp") as figures:
        settings = _LEARNING | {"batch_size": 32, "max_updates": 400, "num_layers": 1, "use_cpu": bench.is_rehearsal}
        state = translation.train(output=model, amp=True, optimized_metric="accuracy", **files, **settings)
        require_at_most(figures, "wrong_tokens_percent", 100 - (state.best_metric or 0), 100 - _LEAST_ACCURACY)
    settings |= {"max_updates": 5, "learning_rate_warmup": 0, "target_vocab": str(model / "vocab.trg.0.json")}
    language_model.train(output=lm, target=files["target"], validation_target=files["validation_target"], **settings)
    with contextlib.suppress(SystemExit):
        lexicon.main(["create", "-m", str(model), "-s", files["source"], "-t", files["target"], "-o", str(shortlist)])
    searches: dict[str, Settings] = {
        "greedy": {"greedy": True},
        "beam, one line at a time": {"batch_size": 1},
        "n-best": {"size": 3},
        "target prefixes": {"target_prefixes": [line.split()[-1] for line in targets]},
        "constraints": {"constraints": [[line.split()[0]] for line in targets], "avoid": [["w0 w0"]] * len(lines)},
        "sampling": {"sample": 4, "top_p": 0.9, "temperature": 2.0, "seed": 1},
    }
    for name, search in searches.items():
        _compare(bench, name, model, _translating(lines, **search))
    _compare(bench, "scoring", model, lambda one: list(zip(targets, one.score(lines, targets), strict=True)))
    _compare(bench, "an ensemble", [model, model], _translating(lines), ensemble_mode="log_linear")
    _compare(bench, "a shortlist", model, _translating(lines), restrict_lexicon=shortlist)
    _compare(bench, "fusion with a language model", model, _translating(lines), lm=lm)
    _compare(bench, "a language model", lm, _translating(targets, max_output_length=5))
    for dtype in ("float16", "bfloat16"):
        _compare(bench, f"beam in {dtype}", model, _translating(lines), dtype=dtype)
    _compare(bench, "CTranslate2", model, _translating(lines, greedy=True), engine="ctranslate2")


def _pretrained(bench: Bench, group: str) -> None:
    # A batch of each width, since CUDA's attention treats some widths apart.
    lines = [" ".join(["a"] * count) for count in range(1, 4 if bench.is_rehearsal else 41)]

    def at_each_width(model: Model) -> Outputs:
        return [one for line in lines for one in _translating([line, "a"], max_output_length=3)(model)]

    for task in tasks_of(group, bench):
        task.train(output=(folder := bench.new_folder()), max_updates=1, use_cpu=bench.is_rehearsal)
        _compare(bench, f"{task.name}, greedy", folder, _translating(lines[:8], greedy=True, max_output_length=8))
        _compare(bench, f"{task.name}, beam at each width", folder, at_each_width)


def _speech(bench: Bench, group: str) -> None:
    random = np.random.default_rng(0)
    sounds = [
        sing(random.integers(0, 10, 3).tolist(), random, SAMPLE_RATE) for _ in range(2 if bench.is_rehearsal else 12)
    ]

    def transcribing(**search: Any) -> Callable[[Model], Outputs]:
        return lambda model: [
            (one.text, one.score) for one in model.transcriptions(sounds, sample_rate=SAMPLE_RATE, **search)
        ]

    def streaming(model: Model) -> Outputs:
        stream = model.stream(sample_rate=SAMPLE_RATE)
        for piece in np.array_split(sounds[0], 3):
            stream.feed(piece)
        return [(stream.finish().text, stream.finish().score)]

    for task in tasks_of(group, bench):
        # An untrained model of ours would write nothing.
        length = (
            _LEARNING | {"max_updates": 150} if group == "speech" and not bench.is_rehearsal else {"max_updates": 1}
        )
        task.train(output=(folder := bench.new_folder()), use_cpu=bench.is_rehearsal, **length)
        for beam_size in (1, 3):
            _compare(bench, f"{task.name}, beam {beam_size}", folder, transcribing(beam_size=beam_size))
        if "chunks" in task.name:
            _compare(bench, f"{task.name}, as a stream", folder, streaming)


def _translating(lines: Sequence[str], size: int = 1, **search: Any) -> Callable[[Model], Outputs]:
    search = {"batch_size": 16} | search
    return lambda model: [(one.text, one.score) for best in model.nbest(lines, size, **search) for one in best]


def _compare(
    bench: Bench,
    name: str,
    path: Path | list[Path],
    search: Callable[[Model], Outputs],
    dtype: str | None = None,
    **loading: Any,
) -> None:
    with bench.case(name) as figures:
        if reason := missing_libraries([loading["engine"]] if "engine" in loading else []):
            raise Skip(reason)
        bench.require_type(dtype)
        with cuda.using(bench.device, tf32=False):
            ours = search(load(path, use_cpu=bench.is_rehearsal, dtype=dtype, **loading))
        pairs = list(zip(ours, search(load(path, use_cpu=True, **loading)), strict=True))
        figures["first_output"] = ours[0][0][:80]
        errors = [abs(own[1] - other[1]) / max(1, abs(other[1])) for own, other in pairs]
        require_at_most(figures, "score_error", float(np.max(errors)), _LIMITS[dtype])
        other_texts = sum(own[0] != other[0] for own, other in pairs) / len(pairs)
        require_at_most(figures, "share_of_other_texts", other_texts, _MOST_OTHER_TEXTS)
