"""Transcribing short recordings with Whisper, beside release 0.2 and faster-whisper, on one thread each.

Release 0.2 must be able to open the model: give a published one, or one that it has tuned.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.harness import faster_whisper_environment, machine, print_table, release_environment, run_python
from benchmarks.speech import word_error_rate
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions

#: Each is given a model, a beam size and recordings. It prints the CPU seconds without loading, and the texts.
_TIMED = """
import json, sys, time
name, beam, *paths = sys.argv[1:]
{}
start = time.process_time()
texts = transcribe()
print("\\n" + json.dumps([time.process_time() - start, texts]))
"""
_OURS = _TIMED.format("""
from sockeye_like import load
model = load(name, use_cpu=True)
transcribe = lambda: model.transcribe(paths, beam_size=int(beam), source_lang="en")
""")
_THEIRS = _TIMED.format("""
from faster_whisper import WhisperModel
model = WhisperModel(name, "cpu", compute_type="float32", cpu_threads=1)
settings = dict(language="en", beam_size=int(beam), without_timestamps=True, temperature=0)
transcribe = lambda: ["".join(part.text for part in model.transcribe(path, **settings)[0]).strip() for path in paths]
""")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Whisper model for English")
    parser.add_argument("manifest", help="recordings of under 30 seconds, with their texts")
    parser.add_argument("--beam-size", type=int, default=5)
    arguments, rows, first = parser.parse_args(), [], 0.0
    recordings = Manifest.read([arguments.manifest], RecordingOptions()).recordings
    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder, "exported")
        run_python(["-m", "sockeye_like.export", "-m", arguments.model, "-o", exported, "--dtype", "float32"])
        for name, program, model, environment in (
            ("release 0.2", _OURS, arguments.model, release_environment()),
            ("sockeye_like", _OURS, arguments.model, {}),
            ("sockeye_like, from an export for CTranslate2", _OURS, exported, {}),
            ("faster-whisper, from that export", _THEIRS, exported, faster_whisper_environment()),
        ):
            words = ["-c", program, model, arguments.beam_size, *(recording.path for recording in recordings)]
            seconds, texts = json.loads(
                run_python(words, environment | {"OMP_NUM_THREADS": "1"}).output.splitlines()[-1]
            )
            first, errors = first or seconds, word_error_rate(texts, [recording.text for recording in recordings])
            rows.append([name, f"{seconds:.1f}", f"{first / seconds:.2f}", f"{errors:.1f}"])
    print(f"{machine()}; {len(recordings)} recordings")
    print_table(["decoder", "CPU seconds", "ratio", "WER"], rows)


if __name__ == "__main__":
    main()
