"""Each objective, encoder and search for speech, with all kinds of augmentation on."""

import numpy as np
import pytest

from sockeye_like import load
from sockeye_like.demos.speech import sing
from test.helpers.runs import NO_DROPOUT, assert_close_run
from test.helpers.speech import CHUNKS, SpeechRun, write_corpus
from test.second_device import events
from test.second_device.kernels import COPIES_IN_CTC
from test.second_device.watching import BFLOAT16, FLOAT16, O2, WAITS_IN_APEX, assert_waits, train_and_resume

AUGMENTED = "--speed-perturbation 0.1 --frequency-masks 1 --time-masks 1 --units word --batch-frames 400"
AUGMENTED += " --gain-perturbation 6 --noise-share 0.5 --reverberation-share 0.5 --telephone-share 0.5"
#: They are inside torch's kernels. Handing it the lengths on the CPU saves two more.
WAITS_IN_CTC = {"_ctc_loss": COPIES_IN_CTC, "_ctc_loss_backward": COPIES_IN_CTC}
SAMPLES = [sing(words, np.random.default_rng(0), 8000) for words in ([1, 2], [3])]
ARPA = "\\data\\\nngram 1=2\n\\1-grams:\n-1 one\n-1 two\n\\end\\\n"

#: Flags, the waits before an update's end, and searches
TRAININGS = {
    "ctc": (
        f"{BFLOAT16} --optimizer muon --encoder rnn --rnn-cell-type gru --deltas 1 --stack-frames 2 --subsampling 2",
        WAITS_IN_CTC,
        [{"beam_size": 1}, {"beam_size": 3}],
    ),
    "ctc-crf": (f"{BFLOAT16} {O2} --encoder transformer --decode-and-evaluate 1", WAITS_IN_CTC, [{"beam_size": 2}]),
    "attention": (
        "--apex-amp --ctc-weight 0.3 --conformer-norm batch --feature-normalization utterance",
        WAITS_IN_CTC | WAITS_IN_APEX,
        [{"beam_size": 2}, {"beam_size": 1, "ctc_weight": 0}],
    ),
    "transducer": (f"{FLOAT16} --ctc-weight 0 --optimizer adamw", {}, [{"beam_size": 1}, {"beam_size": 2}]),
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("sung"), 16)


@pytest.fixture
def run(corpus, tmp_path):
    return SpeechRun(corpus, tmp_path / "model")


def assert_transcribes_as_the_cpu_does(run, searches):
    ours, theirs = load(run.folder), load(run.folder, use_cpu=True)
    for search in searches:
        with events.recording() as recording:
            found = ours.transcriptions(SAMPLES, sample_rate=8000, **search)
        assert recording.kernels
        for result, other in zip(found, theirs.transcriptions(SAMPLES, sample_rate=8000, **search), strict=True):
            assert (result.text, result.words) == (other.text, other.words)
            assert result.score == pytest.approx(other.score, abs=1e-3)
    return ours


@pytest.mark.parametrize("objective", TRAININGS)
def test_it_trains_resumes_and_transcribes(run, objective):
    flags, waits, searches = TRAININGS[objective]
    recordings = train_and_resume(run, f"{AUGMENTED} --objective {objective} {flags}")
    assert_waits(recordings, waits)
    assert_transcribes_as_the_cpu_does(run, searches)
    assert ("gru in torch.bfloat16" in recordings[-1].notes) == (objective == "ctc")
    assert ("sparse mm" in recordings[-1].kernels) == (objective == "ctc-crf")


def test_a_transducers_search_waits_less_than_once_a_frame_for_a_whole_batch(run):
    run.train("--objective transducer --units word --max-updates 1")
    model, frames = load(run.folder), len(SAMPLES[0]) // 320
    with events.recording() as recording:
        model.transcribe(SAMPLES * 4, sample_rate=8000, beam_size=2)
    assert 0 < len(recording.waits) <= frames


def test_chunks_with_a_teacher_a_stream_and_an_ngram_model(run, text_file):
    teacher = run.beside("teacher")
    teacher.train(f"{AUGMENTED} --max-updates 1")
    flags = f"{AUGMENTED} {CHUNKS} --teacher-model {teacher.folder} {FLOAT16} {O2} --optimizer sgd"
    assert_waits(train_and_resume(run, flags), WAITS_IN_CTC)
    model = assert_transcribes_as_the_cpu_does(run, [{"lm": text_file(ARPA), "beam_size": 3}])
    stream = model.stream(sample_rate=8000)
    for part in np.array_split(SAMPLES[0], 2):
        stream.feed(part)
    assert [stream.finish().text] == model.transcribe(SAMPLES[:1], sample_rate=8000)


@pytest.mark.parametrize("objective", ["ctc-crf", "transducer --ctc-weight 0.3 --predictor-context 2"])
def test_a_deterministic_run_takes_ctc_to_the_cpu_and_trains_the_model_that_the_cpu_does(run, objective):
    on_cpu = run.beside("cpu")
    flags = f"{AUGMENTED} {NO_DROPOUT} --objective {objective} --max-updates 2 --optimizer sgd --deterministic"
    with events.recording() as recording:
        run.train(flags)
    assert "_ctc_loss_backward" not in recording.kernels and "convolution_backward" in recording.kernels
    on_cpu.train(f"{flags} --use-cpu")
    assert_close_run(run, on_cpu)
