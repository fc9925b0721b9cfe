"""The commands of Sockeye's tutorials, run by Sockeye 3.1.34 and by this program on a tiny corpus.

Then both run vocab, embeddings, rerank and quantize on the same files, and the outputs are compared.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.harness import ROOT, print_table, sockeye_environment
from sockeye_like.demos.translation import distinct_numbers, english, german

#: Added to each train command, where it overrides the tutorial's own size
TINY = (
    "--num-layers 1 --transformer-model-size 32 --transformer-attention-heads 4 --batch-size 800 --update-interval 1 "
    "--transformer-feed-forward-num-hidden 32 --max-updates 4 --checkpoint-interval 1 --decode-and-evaluate 2 --use-cpu"
)
_VALIDATION = "-vs val.en -vt val.de"
_LARGE = (
    "train --prepared-data prepared --validation-source val.en --validation-target val.de --output model "
    "--num-layers 6 --transformer-model-size 1024 --transformer-attention-heads 16 --amp --batch-type max-word "
    "--transformer-feed-forward-num-hidden 4096 --batch-size 5000 --update-interval 80 --checkpoint-interval 500 "
    "--max-updates 15000 --optimizer-betas 0.9:0.98 --initial-learning-rate 0.06325 --seed 1 "
    "--learning-rate-scheduler-type inv-sqrt-decay --learning-rate-warmup 4000"
)
#: A command reads the file ``line`` on standard input. One with --dist runs under torchrun.
TUTORIALS = {
    "sequence copy": [
        "train -s train.en -t train.en -vs val.en -vt val.en --encoder transformer --decoder transformer "
        "--num-layers 1:1 --num-embed 32 --transformer-model-size 32 --transformer-feed-forward-num-hidden 64 "
        "--transformer-attention-heads 4 --use-cpu --max-num-checkpoint-not-improved 3 -o seqcopy_model",
        "translate -m seqcopy_model --use-cpu -c 3",
    ],
    "WMT": [
        "prepare_data -s train.en -t train.de -o train_data --shared-vocab",
        f"train -d train_data {_VALIDATION} --max-seq-len 60 --decode-and-evaluate 500 --use-cpu -o wmt_model "
        "--shared-vocab --max-num-epochs 3",
        "translate -m wmt_model",
        "embeddings -m wmt_model -s source",
        "translate --use-cpu -m wmt_model wmt_model wmt_model",
        "average -o wmt_model/param.best wmt_model",
    ],
    "large data": [
        "prepare_data --source train.en --target train.de --shared-vocab --word-min-count 2 --max-seq-len 95 "
        "--pad-vocab-to-multiple-of 8 --num-samples-per-shard 10000000 --output prepared --max-processes 2",
        _LARGE,
        f"{_LARGE} --output shared_model --dist --quiet-secondary-workers",
        "translate --input val.en --output out --model model --dtype float16 --beam-size 5 --batch-size 64",
    ],
    "multilingual": [
        "prepare_data -s train.en -t train.de -o tagged_data --shared-vocab",
        f"train -d tagged_data {_VALIDATION} --shared-vocab --weight-tying-type src_trg_softmax -o iwslt_model",
        "translate -i val.en -o out -m iwslt_model --beam-size 10 --length-penalty-alpha 1.0 --batch-size 64",
    ],
    "adaptation": [
        f"train -s train.en -t train.de {_VALIDATION} -o base_model",
        f"train -s val.en -t val.de {_VALIDATION} --params base_model/params.best --learning-rate-scheduler-type none "
        "--source-vocab base_model/vocab.src.0.json --target-vocab base_model/vocab.trg.0.json --lhuc all -o adapted",
    ],
}
#: Sockeye 3.1.34 itself refuses these flags of its multilingual tutorial.
OUTDATED = "translate -m iwslt_model --device-ids 1"


def write_inputs(folder: Path) -> None:
    numbers = distinct_numbers(300)
    for name, own in (("val", numbers[:8]), ("train", numbers[8:])):
        for suffix, spell in (("en", english), ("de", german)):
            (folder / f"{name}.{suffix}").write_text("".join(f"{spell(number)}\n" for number in own))
    (folder / "line").write_text("twenty one unheard\n")


def shrunk(command: str) -> list[str]:
    return shlex.split(f"{command} {TINY}" if command.startswith("train") else command)


def run(package: str, command: str, folder: Path) -> subprocess.CompletedProcess[str]:
    name, *words = shrunk(command)
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"] if "--dist" in words else []
    environment = os.environ | (sockeye_environment() if package == "sockeye" else {"PYTHONPATH": str(ROOT)})
    line = [sys.executable, *launch, "-m", f"{package}.{name}", *words]
    text = (folder / "line").read_text()
    return subprocess.run(line, cwd=folder, env=environment, input=text, capture_output=True, text=True)


def same_outputs(folder: Path) -> dict[str, bool]:
    """`folder` has Sockeye's models."""
    both, same = ("sockeye", "sockeye_like"), {}
    (folder / "json").write_text(
        "".join(f"{json.dumps({'text': line})}\n" for line in (folder / "val.en").read_text().splitlines())
    )
    run(
        "sockeye", "translate -m wmt_model -i json --json-input --nbest-size 5 -o nbest --use-cpu", folder
    ).check_returncode()
    for metric in ("bleu", "chrf", "isometric-lc"):
        command = f"rerank -r val.de -hy nbest -m {metric} --return-score"
        # Translations that tie come in another order.
        theirs, ours = (
            [json.loads(line)["scores"] for line in run(package, command, folder).stdout.splitlines()]
            for package in both
        )
        same[command] = bool(ours) and theirs == ours
    for command in ("embeddings -m wmt_model -s source", "embeddings -m wmt_model -s target -n -k 3 -g 0.1"):
        theirs, ours = (run(package, command, folder).stdout for package in both)
        same[command] = bool(ours) and theirs == ours
    for package in both:
        shutil.copytree(folder / "wmt_model", folder / f"{package}.half", symlinks=True)
        run(package, f"vocab -i train.en train.de -o {package}.json --num-words 30", folder).check_returncode()
        run(package, f"quantize -m {package}.half", folder).check_returncode()
    vocabularies = [list(json.loads((folder / f"{package}.json").read_bytes()).items()) for package in both]
    same["vocab"] = vocabularies[0] == vocabularies[1]
    weights = [torch.load(folder / f"{package}.half" / "params.best", weights_only=True) for package in both]
    outputs = [
        run("sockeye", f"translate -m {package}.half --use-cpu --dtype float32", folder).stdout for package in both
    ]
    same["quantize, and Sockeye's translation with the result"] = (
        all(torch.equal(tensor, weights[1][name]) for name, tensor in weights[0].items())
        and bool(outputs[0])
        and outputs[0] == outputs[1]
    )
    return same


def main() -> None:
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        folders, rows = {"sockeye": Path(theirs), "sockeye_like": Path(ours)}, []
        for folder in folders.values():
            write_inputs(folder)
        for title, commands in (*TUTORIALS.items(), ("multilingual, with --device-ids", [OUTDATED])):
            for command in commands:
                ended = [run(package, command, folder) for package, folder in folders.items()]
                results = [one.stderr.strip().splitlines()[-1][:90] if one.returncode else "runs" for one in ended]
                rows.append([title, command.split()[0], *results])
        print_table(["tutorial", "command", "Sockeye", "sockeye_like"], rows)
        print_table(
            ["command", "same output"], [[name, str(same)] for name, same in same_outputs(Path(theirs)).items()]
        )


if __name__ == "__main__":
    main()
