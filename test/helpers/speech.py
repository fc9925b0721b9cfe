import shlex
from dataclasses import dataclass

from sockeye_like.demos.speech import write_recordings
from test.helpers.runs import Run

TINY = (
    "--task speech --num-mel-bins 16 --subsampling-channels 4 --num-layers 1 --transformer-model-size 16 "
    "--transformer-attention-heads 2 --transformer-feed-forward-num-hidden 16 --encoder conformer "
    "--initial-learning-rate 0.01 --decode-and-evaluate 0 --checkpoint-interval 5"
)
LEARNING = (
    "--units word --num-mel-bins 24 --subsampling-channels 8 --transformer-model-size 32 --batch-frames 1500 "
    "--transformer-dropout-attention 0 --transformer-dropout-act 0 --transformer-dropout-prepost 0 "
    "--learning-rate-scheduler-type linear-decay --learning-rate-warmup 20 --max-updates 250 --optimizer muon "
    "--gradient-clipping-type norm --checkpoint-interval 125 --decode-and-evaluate -1 --optimized-metric wer"
)
CHUNKS = "--chunk-frames 24 --chunk-left-context 16 --chunk-right-context 12 --chunk-jitter 8"
OBJECTIVES = {
    "ctc": "",
    "ctc-crf": f"{CHUNKS} --deltas 1 --feature-normalization level --max-updates 500",
    "attention": "--ctc-weight 0.3",
    "transducer": "--ctc-weight 0.3 --max-updates 500",
}


@dataclass(frozen=True)
class SpeechRun(Run):
    usual_flags = TINY

    def words(self, flags=""):
        training = "" if "--prepared-data" in flags or "--manifest" in flags else f"--manifest {self.corpus}/train.tsv"
        tiny = self.usual_flags + " --batch-frames 600" * ("--batch-type" not in flags)
        validation = "" if "--validation-" in flags else f"--validation-manifest {self.corpus}/val.tsv"
        return shlex.split(f"{training} {validation} -o {self.folder} {tiny} {flags}")


class EagerSpeechRun(SpeechRun):
    usual_flags = f"{TINY} --execution eager"


def write_corpus(folder, count):
    write_recordings(folder / "train.tsv", count, seed=0)
    write_recordings(folder / "val.tsv", 8, seed=1)
    return folder


def with_columns(manifest, **columns):
    """Writes a copy with further columns, whose values repeat."""
    header, *rows = manifest.read_text().splitlines()
    more = [[values[row % len(values)] for values in columns.values()] for row in range(len(rows))]
    lines = ["\t".join([line, *cells]) for line, cells in zip([header, *rows], [columns, *more], strict=True)]
    (path := manifest.with_stem(f"{manifest.stem}-more")).write_text("".join(f"{line}\n" for line in lines))
    return path


def refusal(result):
    """The console of a command that must have been refused."""
    assert result.status == 2, result.err
    return result.err


def assert_keeps(path, command, line):
    """The command is refused with `path` as its last word, and leaves that file as it was."""
    before = path.read_bytes()
    assert path.name in refusal(command(f"{line} {path}")) and path.read_bytes() == before
