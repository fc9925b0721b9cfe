"""The commands of the docs, on tiny files. Training is cut short, and torchrun and pipes are left out.

The tutorial is run whole, by test_tutorial.py.
"""

import gzip
import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import soundfile

from sockeye_like.demos.speech import write_recordings
from test.helpers import ROOT, hf_speech, hf_text
from test.helpers.media import encode
from test.helpers.tables import tmx

TINY = "--num-layers 1 --transformer-model-size 16 --transformer-feed-forward-num-hidden 16"
TEXT_MODEL = f"train -s train.en -t train.de -vs val.en -vt val.de -o model {TINY} --decode-and-evaluate 1"
SPEECH_MODEL = "train --config speech/ctc --manifest train.tsv --validation-manifest val.tsv -o model"
ON_THE_HUB = {
    "Helsinki-NLP/opus-mt-en-de": "marian",
    "google-t5/t5-small": "t5",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "qwen3",
}
SPEECH_ON_THE_HUB = {"openai/whisper-small": "whisper", "facebook/wav2vec2-base-960h": "wav2vec2"}
WORDS = "\\data\\\nngram 1=3\n\n\\1-grams:\n-1 <s>\n-1 </s>\n-1 one\n\n\\end\\\n"


def blocks():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        if page.name == "tutorial.md":
            continue
        for number, block in enumerate(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)):
            commands = re.findall(r'(?:echo "(.*)" \|)?.* -m sockeye_like\.(.*)', block.replace("\\\n", ""))
            if commands and "..." not in block and "SLURM" not in block:
                yield pytest.param(commands, id=f"{page.stem}-{number}")


def write_inputs(commands):
    for name in re.findall(r"\S+\.(?:en|de|fr|out|pos|case|tagged|mixed)\b\S*", f"{TEXT_MODEL} {commands}"):
        tag = "<fr> " * ("tagged" in name)
        Path(name).write_text(f"{tag}two dogs play .\n{tag}a man sleeps .\n")
    for part in ("train", "val", "test", "english", "german"):
        write_recordings(Path(f"{part}.tsv"), 3, seed=0)
    for name in ("one.wav", "two.mp3", "chapter.mp3"):
        soundfile.write(name, *soundfile.read("val/0.wav"))
    Path("recordings").mkdir()
    for name in ("call.m4a", "talk.mp4", "recordings/one.m4a"):
        encode(name, *soundfile.read("val/0.wav", dtype="float32"), "aac", video="talk" in name)
    for name in ("chapter.txt", "recordings/one.txt"):
        Path(name).write_text("One.\n")
    for number, ending in itertools.product(range(39 * ("recordings/ --validation-size" in commands)), ("m4a", "txt")):
        shutil.copy(f"recordings/one.{ending}", f"recordings/{number}.{ending}")
    Path("memory.tmx").write_text(tmx(hf_text.pairs(4000)))
    for name in re.findall(r"\S+\.jsonl", commands):
        others = {"rejected": "man", "product": "x", "document": "1"}
        rows = ({"en": source, "de": target, **others} for source, target in hf_text.pairs(600))
        Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Path("page.txt").write_text("two <b>dogs</b> play with ACME-7 .\n")
    Path("terms.tsv").write_text("dogs\tman\n")
    Path("words.arpa.gz").write_bytes(gzip.compress(WORDS.encode()))


@pytest.mark.long
@pytest.mark.parametrize("commands", list(blocks()))
def test_the_commands_of_an_example(command, commands, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, family in ON_THE_HUB.items():
        if name in str(commands):
            # A local path wins over a name.
            hf_text.build(hf_text.FAMILIES[family], Path(name))
    for name, family in SPEECH_ON_THE_HUB.items():
        if name in str(commands):
            hf_speech.build(family, Path(name))
    lines = [line for _, line in commands]
    write_inputs(" ".join(lines))
    if not any(re.match(r"train .*-o model", line) for line in lines):
        first = SPEECH_MODEL if "transcribe" in lines[0] else TEXT_MODEL
        updates = 8 if "average" in lines[0] else 1
        assert command(f"{first} --max-updates {updates} --checkpoint-interval 1 --execution eager").status == 0
    for typed, line in commands:
        if line.startswith("train"):
            line += f" --max-updates 1 {TINY * ('--finetune' not in line)}"
        if typed:
            Path("typed").write_text(typed)
        result = command(line.replace("--sample-rate 16000", "one.wav") + " -i typed" * bool(typed))
        assert result.status == 0, (line, result.err)
