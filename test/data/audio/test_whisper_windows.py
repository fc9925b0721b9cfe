import numpy as np
import pytest

from sockeye_like.data.audio.whisper_tokens import TIMESTAMP_SECONDS
from sockeye_like.data.audio.whisper_windows import Clip, Layout
from sockeye_like.tasks.speech.pretrained.folder import PretrainedSpeech
from sockeye_like.tasks.speech.pretrained.whisper_recognition import without_loop
from test.pretrained import tiny_speech
from test.pretrained.tiny_speech import RATE, WINDOW_SECONDS


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return PretrainedSpeech.open(str(tiny_speech.build("whisper", tmp_path_factory.mktemp("whisper") / "model"))).units


def beep(number):
    """Its level tells which it is. Its one label is that number."""
    tone = (number / 20 * np.sin(np.arange(RATE // 10 * number))).astype(np.float32)
    return Clip(np.pad(tone, RATE // 5), [number])


@pytest.mark.parametrize("in_windows", [False, True])
def test_every_recording_is_taught_once_with_the_times_of_its_sound(tokens, in_windows):
    layout, timed = Layout(tokens, "en", RATE, WINDOW_SECONDS * RATE), 0
    for seed in range(10):
        rows = layout.varied(list(map(beep, range(1, 10))), in_windows, np.random.RandomState(seed))
        assert [one for row in rows for one in row.labels if one < tokens.end] == list(range(1, 10))
        for row in rows:
            assert row.inputs[2:] == row.labels[1:-1] and row.labels[-1] == tokens.end
            for start, number, end in zip(row.inputs, row.inputs[1:], row.inputs[2:], strict=False):
                if number < tokens.end and tokens.no_times not in row.inputs:
                    first, last = (round((one - tokens.time(0)) * TIMESTAMP_SECONDS * RATE) for one in (start, end))
                    assert (last - first) / RATE == pytest.approx(number / 10, abs=0.12)
                    energy, timed = np.square(row.samples[first:last]).sum(), timed + 1
                    assert energy == pytest.approx(np.square(beep(number).samples).sum(), rel=0.01)
    assert timed > 10


def test_text_comes_back_whole_and_never_becomes_a_special_token(tokens):
    for text in ("the dog <|endoftext|> <|0.00|>", "Straße im 公园"):
        ids = tokens.encode(text)
        assert max(ids) < tokens.end and tokens.decode(ids).strip() == text
    assert [word for word, *_ in tokens.words(tokens.encode("a dog, 公园"))] == ["a", "dog,", "公", "园"]


def test_a_loop_is_cut_to_one_turn_and_a_few_repeats_stay():
    assert without_loop([7, 8, *[1, 2, 3] * 9]) == [7, 8, 1, 2, 3]
    assert without_loop([7, 1, 1, 1, 1]) == [7, 1, 1, 1, 1]


def test_few_recordings_reach_the_end_of_a_window_too(tokens):
    layout = Layout(tokens, "en", RATE, WINDOW_SECONDS * RATE)
    windows = [layout.varied([beep(1)] * 3, True, np.random.RandomState(seed))[1] for seed in range(20)]
    ends = [np.flatnonzero(row.samples)[-1] / len(row.samples) for row in windows]
    assert min(ends) < 0.75 and max(ends) > 0.85
