"""The peak memory of `--parallel fsdp` on four workers, for 400 million parameters, checkpoints and a resume included.

Batches are tiny, so activations count for little. It needs about 14 GB of memory and 20 GB of disk.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness import machine, print_table, run_python
from benchmarks.large_corpus import repeat
from benchmarks.workloads import text_flags

SHAPES = {"tiny": (1, 16), "large": ("14:13", 1024)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tokenized train.en, train.de, val.en and val.de")
    parser.add_argument("--workers", type=int, default=4)
    arguments, peaks = parser.parse_args(), {}
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", arguments.workers]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        training = text_flags(arguments.data)[:4]
        _, source, _, target = repeat(arguments.data, 8, folder)
        flags = [*training, "-vs", source, "-vt", target, "--parallel", "fsdp", "--use-cpu", "--keep-last-params", 1]
        flags += ["--batch-type", "sentence", "--batch-size", 2, "--checkpoint-interval", 2, "--decode-and-evaluate", 1]
        for name, (layers, width) in SHAPES.items():
            shape = ["--num-layers", layers, "--transformer-model-size", width]
            shape += ["--transformer-feed-forward-num-hidden", 4 * width, "-o", folder / name]
            for stage, updates in (("start", 4), ("resume", 6)):
                command = [*launch, "-m", "sockeye_like.train", *flags, *shape, "--max-updates", updates]
                peaks[name, stage] = run_python(command).peak_megabytes
        weights = (folder / "large" / "params.best").stat().st_size / 2**20
    print(f"{machine()}; {weights:,.0f} MB of weights")
    rows = [
        [stage, *(f"{peaks[name, stage]:,.0f} MB" for name in SHAPES)]
        + [f"{(peaks['large', stage] - peaks['tiny', stage]) / weights:.2f}"]
        for stage in ("start", "resume")
    ]
    print_table(["largest worker", *SHAPES, "difference, in multiples of the weights"], rows)


if __name__ == "__main__":
    main()
