"""Clients that each send one sentence at a time over loopback, beside `translate` on the whole file.

The clients run on the same machine. With --requests, the server then answers so many more, and its memory is shown.
"""

import argparse
import asyncio
import itertools
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from benchmarks.decoding import ours
from benchmarks.harness import machine, print_table

_HEAD = b"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


async def ask_all(port: int, lines: Iterable[str], clients: int) -> list[tuple[int, float, str]]:
    """Each line's number, latency and translation. A client library would take more of the cores than the server."""
    numbered, answers = enumerate(lines), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number, line in numbered:
            body, start = json.dumps({"q": line, "source": "en", "target": "de"}).encode(), time.perf_counter()
            writer.write(_HEAD % len(body) + body)
            (length,) = re.findall(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            answer = json.loads(await reader.readexactly(int(length)))
            answers.append((number, time.perf_counter() - start, answer["translatedText"]))
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return sorted(answers)


def megabytes(process: int) -> str:
    return f"{psutil.Process(process).memory_info().rss / 2**20:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model from English to German")
    parser.add_argument("source", type=Path, help="a file of its input")
    parser.add_argument("--clients", type=int, nargs="+", default=[32, 64, 128])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests", type=int, default=0)
    arguments, flags = parser.parse_known_args()
    lines, rows = arguments.source.read_text().splitlines(), []
    command = [sys.executable, "-m", "sockeye_like.serve", "-m", str(arguments.model), "--port", "0", "--use-cpu"]
    command += ["--source-lang", "en", "--target-lang", "de", *flags]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
    ):
        try:
            port = int(re.findall(r"127.0.0.1:(\d+)", next(line for line in server.stderr if "Ready" in line))[0])
            source = Path(shutil.copy(arguments.source, f"{folder}/source"))
            for clients in sorted(arguments.clients * arguments.rounds):
                seconds, expected = ours(arguments.model, source, None, *flags)
                start = time.perf_counter()
                _, latencies, texts = zip(*asyncio.run(ask_all(port, lines, clients)), strict=True)
                served, slowest = time.perf_counter() - start, statistics.quantiles(latencies, n=100)[-1]
                speeds = [f"{len(lines) / duration:.0f}" for duration in (seconds, served)]
                times = [f"{1000 * latency:.0f}" for latency in (statistics.median(latencies), slowest)]
                same = sum(map(str.__eq__, texts, expected))
                rows.append([str(clients), *speeds, f"{seconds / served:.2f}", *times, str(same)])
            print(f"{machine()}; {len(lines)} lines")
            print_table(
                ["clients", "translate /s", "serve /s", "ratio", "median ms", "99th percentile ms", "same output"],
                rows,
            )
            alone = statistics.median(answer[1] for answer in asyncio.run(ask_all(port, lines[:50], 1)))
            print(f"\nA lone client waits {1000 * alone:.0f} ms. Memory: {megabytes(server.pid)}")
            # No two requests are the same, in case something is kept for each text.
            varied = (f"{line} {number}" for number, line in enumerate(itertools.cycle(lines)))
            for tenth in range(1, 11) if arguments.requests else ():
                asyncio.run(ask_all(port, itertools.islice(varied, arguments.requests // 10), clients))
                print(f"After {tenth * arguments.requests // 10:,} more requests: {megabytes(server.pid)}", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
