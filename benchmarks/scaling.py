"""Time and peak memory of jobs that could grow faster than their input, each at one and at ten times the size.

Each measurement has a process of its own and one thread. Its time begins after the imports and, unless loading is
the job, after the model is loaded. Its memory is the whole process's.
"""

import argparse
import contextlib
import io
import itertools
import json
import random
import re
import resource
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import corpus_file, machine, print_table, run_python
from sockeye_like import UserError, load
from sockeye_like.storage.lines import read_lines
from sockeye_like.storage.model_dir import ModelDir

T5, WHISPER, LANGUAGES = "google-t5/t5-small", "openai/whisper-tiny", {"source_lang": "en", "target_lang": "de"}
GLOSSARY = (
    "dog Köter, cat Mieze, horse Gaul, bird Piepmatz, fish Karpfen, table Tafel, chair Sessel, window Luke, garden "
    "Hof, river Strom, mountain Gipfel, car Karre, bicycle Drahtesel, apple Boskop, bread Laib, book Schmöker, lamp "
    "Leuchte, shirt Kittel, shoe Treter, house Bude"
)
Job = Callable[[], object]


def captions(data: argparse.Namespace, language: str) -> list[str]:
    return list(read_lines(str(corpus_file(data.raw, f"val.{language}")), "utf-8"))


def long_line(data: argparse.Namespace, words: int, seed: int = 0) -> str:
    """With a seed, a fifth of its words are others."""
    every, generator = " ".join(captions(data, "de")).split(), random.Random(seed)
    line = itertools.islice(itertools.cycle(every), words)
    return " ".join(generator.choice(every) if seed and generator.random() < 0.2 else word for word in line)


def evaluate(data: argparse.Namespace, words: int) -> Job:
    import jiwer  # noqa: F401

    import sockeye_like.cli.evaluate  # noqa: F401
    from sockeye_like.evaluate import main

    for seed, name in enumerate(("reference", "output")):
        (data.folder / name).write_text(long_line(data, words, seed))
    flags = f"-r {data.folder}/reference -i {data.folder}/output --report {data.folder}/{words}.html"
    return lambda: main.run(f"{flags} --metrics bleu chrf ter rouge1 rouge2 rougel wer cer".split())


def rerank(data: argparse.Namespace, words: int) -> Job:
    import sockeye_like.cli.rerank  # noqa: F401
    from sockeye_like.rerank import main

    (data.folder / "reference").write_text(long_line(data, words))
    (data.folder / "nbest").write_text(json.dumps({"translations": [long_line(data, words, n) for n in range(1, 6)]}))
    return lambda: main.run(f"-r {data.folder}/reference -hy {data.folder}/nbest --metric chrf".split())


def constraints(data: argparse.Namespace, count: int) -> Job:
    """Each is a word of its sentence's reference that the free translation lacks."""
    model, sources = load(T5, **LANGUAGES), [f"{line.rstrip('. ')}." for line in captions(data, "en")[:count]]
    free = " ".join(model.translate(sources))
    phrases = [
        next((word for word in re.findall(r"\w+", reference)[::-1] if word not in free), "Zebra")
        for reference in captions(data, "de")[:count]
    ]
    return lambda: model.translate([" ".join(sources)], constraints=[phrases])


def glossary(data: argparse.Namespace, count: int) -> Job:
    model, terms = load(T5, **LANGUAGES), dict(entry.split() for entry in GLOSSARY.split(",")[:count])
    *others, last = terms
    return lambda: model.translate([f"I see a {', a '.join(others)} and a {last}."], glossary=terms)


def impossible_constraint(data: argparse.Namespace, count: int) -> Job:
    from sockeye_like import LinesFailed

    model, sources = load(T5, **LANGUAGES), captions(data, "en")[:count]

    def translate() -> None:
        try:
            model.translate(sources, constraints=[["Hund " * 50], *[[]] * (count - 1)], max_output_length=40)
        except LinesFailed as error:
            assert sum(bool(best.text) for best, *_ in error.results) == count - 1

    return translate


def damaged_export(data: argparse.Namespace, megabytes: int) -> Job:
    (record := data.folder / "export" / "sockeye-like" / "export.json").parent.mkdir(parents=True, exist_ok=True)
    record.write_text('{"format": 1, "kind": "ctranslate2", "dtype": "int8", "languages": {}, "has_shortlist": false}')
    (data.folder / "export" / "checksums.sha256").write_text(f"{'0' * 64}  model.bin\n")
    with (data.folder / "export" / "model.bin").open("w+b") as file:
        file.truncate(megabytes * 10**6)
        # Filling the page cache would take longer than the check.
        while file.read(2**20):
            pass

    def check() -> None:
        with contextlib.suppress(UserError):
            ModelDir.open(data.folder / "export").foreign_weights()
            raise AssertionError("The damage went unnoticed.")

    return check


def write_t5(folder: Path, millions: int) -> None:
    """With random weights in bfloat16. The embeddings have 16.4 million, and each pair of layers 7.3."""
    import torch
    import transformers

    layers = round((millions - 16.4) / 7.34)
    config = transformers.AutoConfig.from_pretrained(T5, num_layers=layers, num_decoder_layers=layers)
    transformers.AutoModelForSeq2SeqLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(T5).save_pretrained(folder)


def ctranslate2_load(data: argparse.Namespace, millions: int) -> Job:
    """The first time that this is measured for a size, it converts."""
    import ctranslate2.converters  # noqa: F401

    if not (folder := data.folder / f"t5-{millions}").exists():
        run_python(["-c", f"from benchmarks.scaling import write_t5; write_t5({str(folder)!r}, {millions})"])
    return lambda: load(folder, engine="ctranslate2", **LANGUAGES)


class Served:
    """A server in this process, so that its time counts."""

    def __init__(self, flags: str) -> None:
        import torch

        from sockeye_like.config.reading import read_settings
        from sockeye_like.serving.options import ServeSettings
        from sockeye_like.serving.server import Server

        server = Server(
            read_settings(ServeSettings, "serve", [*flags.split(), "--port", "0"]), "key", torch.device("cpu")
        )
        self._stack = contextlib.ExitStack()
        self.stop = self._stack.close
        self._port = int(self._stack.enter_context(server.listening()).rpartition(":")[2])
        server.load_models()

    def send(self, route: str, media_type: str, body: bytes, key: str = "key", withheld: int = 0) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self._port))
        head = f"POST {route} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\nContent-Type: {media_type}\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body[: len(body) - withheld])
        return connection

    def send_text(self, text: str, **more: Any) -> socket.socket:
        body = json.dumps({"q": text, "source": "en", "target": "de"}).encode()
        return self.send("/translate", "application/json", body, **more)


def await_success(connection: socket.socket) -> None:
    with connection, connection.makefile("rb") as answer:
        assert answer.readline().split()[1] == b"200"


def clients_that_leave(data: argparse.Namespace, count: int) -> Job:
    """They leave half a second after the last has sent its text. Then one sentence is translated."""
    server, sources = Served(f"-m {T5} --source-lang en --target-lang de"), captions(data, "en")

    def leave_and_ask() -> None:
        connections = [server.send_text(" ".join(sources)[:20_000]) for _ in range(count)]
        time.sleep(0.5)
        for connection in connections:
            connection.close()
        await_success(server.send_text(sources[0]))
        server.stop()

    return leave_and_ask


def unfinished_bodies(data: argparse.Namespace, count: int) -> Job:
    """Then one sentence is translated, and the server stops."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (3 * count + 100, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    server, sentence = Served(f"-m {T5} --source-lang en --target-lang de"), captions(data, "en")[0]

    def stall_and_ask() -> None:
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(server.send_text(sentence, key="", withheld=5))
            await_success(server.send_text(sentence))
            server.stop()

    return stall_and_ask


def recording(data: argparse.Namespace, seconds: int) -> Job:
    import numpy as np
    import soundfile

    paths = sorted((data.an4 / "audio").rglob("*.flac"))[:400]
    samples = np.concatenate([soundfile.read(path, dtype="int16")[0] for path in paths])
    soundfile.write(file := io.BytesIO(), np.resize(samples, 16_000 * seconds), 16_000, format="FLAC")
    form = b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%b\r\n--boundary--\r\n'
    server, media_type = Served(f"-m {WHISPER} --greedy"), "multipart/form-data; boundary=boundary"
    return lambda: await_success(server.send("/v1/audio/transcriptions", media_type, form % file.getvalue()))


#: Each job, and its smaller size
CASES: dict[str, tuple[Callable[[argparse.Namespace, int], Job], int]] = {
    "`evaluate`, all metrics and the report: words in the line": (evaluate, 1100),
    "`rerank`, five translations: words in the line": (rerank, 1100),
    "sentences in a line, and as many constraints": (constraints, 4),
    "glossary terms in a sentence": (glossary, 2),
    "lines, of which one has a constraint that cannot be met": (impossible_constraint, 10),
    "megabytes of a damaged export": (damaged_export, 400),
    "first load with `--engine ctranslate2`: millions of weights": (ctranslate2_load, 24),
    "second load": (ctranslate2_load, 24),
    "`serve`: clients that send 20,000 characters and leave": (clients_that_leave, 8),
    "`serve`: unfinished bodies without the key, and a stop": (unfinished_bodies, 256),
    "`serve`: seconds of a recording": (recording, 60),
}


def measure(data: argparse.Namespace, name: str, size: int) -> None:
    job = globals()[name](data, size)
    start = time.process_time(), time.perf_counter()
    job()
    seconds = time.process_time() - start[0], time.perf_counter() - start[1]
    print("\nMeasured:", *seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def rows(data: argparse.Namespace, folder: str) -> Iterator[list[str]]:
    environment = {"OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": f"{folder}/cache", "HF_HOME": data.hub_cache}
    for title, (case, size) in CASES.items():
        if data.only and case.__name__ not in data.only:
            continue
        results = []
        for scaled in (size, 10 * size):
            flags = [data.raw, data.an4, "--folder", folder, "--measure", case.__name__, scaled]
            output = run_python(["-m", "benchmarks.scaling", *flags], environment).output
            results.append(list(map(float, re.findall(r"Measured: (.*)", output)[-1].split())))
        cpu, wall, memory = zip(*results, strict=True)
        row = [title, f"{size:,} / {10 * size:,}", f"{cpu[0]:.2f} / {cpu[1]:.2f}", f"{cpu[1] / cpu[0]:.1f}"]
        row += [f"{memory[0]:,.0f} / {memory[1]:,.0f}", f"{memory[1] / memory[0]:.1f}"]
        row += [f"{wall[0]:.1f} / {wall[1]:.1f}"]
        print(*row, sep=" | ", flush=True)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw", type=Path, help="a folder with Multi30k's raw val.en and val.de")
    parser.add_argument("an4", type=Path, help="a folder with AN4's recordings, as FLAC files in audio/")
    parser.add_argument("--only", nargs="+", choices=sorted({case.__name__ for case, _ in CASES.values()}))
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    data = parser.parse_args()
    if data.measure:
        return measure(data, data.measure[0], int(data.measure[1]))
    from huggingface_hub.constants import HF_HOME

    # It would move along with the cache of conversions.
    data.hub_cache = HF_HOME
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        print_table(["job", "sizes", "CPU seconds", "ratio", "peak MB", "ratio", "seconds"], list(rows(data, folder)))


if __name__ == "__main__":
    main()
