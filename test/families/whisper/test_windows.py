import itertools

import numpy as np
import pytest

from sockeye_like.families.family import LoadOptions
from sockeye_like.families.speech.batches import Clip
from sockeye_like.families.whisper.family import Whisper
from sockeye_like.families.whisper.recognizer import without_loop
from sockeye_like.families.whisper.task import WindowLayout, default_window_share
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.tokenizers.whisper import TIMESTAMP_SECONDS
from test.helpers import hf_speech
from test.helpers.hf_speech import RATE, WINDOW_SECONDS


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return Whisper(
        ModelDir.open(hf_speech.build("whisper", tmp_path_factory.mktemp("whisper") / "model")), LoadOptions()
    ).units


def beep(number):
    """Its level tells which it is. Its one label is that number."""
    tone = (number / 20 * np.sin(np.arange(RATE // 10 * number))).astype(np.float32)
    samples = np.pad(tone, RATE // 5)
    return Clip(len(samples), [number], lambda: samples, "en")


def more(number):
    return lambda _: itertools.repeat(beep(number))


@pytest.mark.parametrize("in_windows", [False, True])
def test_every_recording_is_taught_once_with_the_times_of_its_sound(tokens, in_windows):
    layout, timed = WindowLayout(tokens, None, RATE, WINDOW_SECONDS * RATE), 0
    for seed in range(10):
        clips, random = list(map(beep, range(1, 10))), np.random.RandomState(seed)
        rows = layout.windows(clips, more(10), random) if in_windows else layout.short(clips, random)
        rows = [row.render() for row in rows]
        assert [label for row in rows for label in row.labels if label < 10] == list(range(1, 10))
        for row in rows:
            assert row.inputs[2:] == row.labels[1:-1] and row.labels[-1] == tokens.end
            for start, number, end in zip(row.inputs, row.inputs[1:], row.inputs[2:], strict=False):
                if number < tokens.end and tokens.no_times not in row.inputs:
                    first, last = (round((label - tokens.time(0)) * TIMESTAMP_SECONDS * RATE) for label in (start, end))
                    assert (last - first) / RATE == pytest.approx(number / 10, abs=0.12)
                    energy, timed = np.square(row.samples[first:last]).sum(), timed + 1
                    assert energy == pytest.approx(np.square(beep(number).samples).sum(), rel=0.01)
    assert timed > 10


def test_text_comes_back_whole_and_never_becomes_a_special_token(tokens):
    for text in ("the dog <|endoftext|> <|0.00|>", "Straße im 公园"):
        ids = tokens.encode(text)
        assert max(ids) < tokens.end and tokens.decode(ids).strip() == text
    assert [word for word, *_ in tokens.words(tokens.encode("a dog, 公园"))] == ["a", "dog,", "公", "园"]
    assert [word for word, *_ in tokens.words(tokens.encode("สวัสดีครับ ยินดี"))] == ["สวัสดีครับ", "ยินดี"]


def test_a_loop_is_cut_to_one_turn_and_a_few_repeats_stay():
    assert without_loop([7, 8, *[1, 2, 3] * 9]) == [7, 8, 1, 2, 3]
    assert without_loop([7, 1, 1, 1, 1]) == [7, 1, 1, 1, 1]


def test_a_single_recording_is_taught_in_windows_that_go_on_after_it(tokens):
    layout = WindowLayout(tokens, None, RATE, WINDOW_SECONDS * RATE)
    rows = [layout.windows([beep(1)], more(4), np.random.RandomState(seed))[0] for seed in range(40)]
    rows = [row.render() for row in rows]
    assert 0.7 < np.mean([4 in row.labels for row in rows]) < 1
    cut = [row for row in rows if row.samples[-RATE // 100 :].any()]
    assert len(cut) > 3
    for row in rows:
        loud = np.flatnonzero(row.samples)
        starts = loud[np.diff(loud, prepend=-RATE) > RATE // 10]
        # Every sound has its text, but for one that the window cuts. That has only its start.
        is_open = row.inputs[-1] >= tokens.time(0) and row.inputs[-2] >= tokens.time(0)
        assert len(starts) == sum(label < tokens.end for label in row.labels) + is_open
        if is_open:
            assert (row.inputs[-1] - tokens.time(0)) * TIMESTAMP_SECONDS == pytest.approx(starts[-1] / RATE, abs=0.1)


def test_a_small_corpus_gets_more_windows():
    assert [default_window_share(60 * minutes) for minutes in (0, 3, 10, 15, 30, 6000)] == [0.75] * 3 + [
        0.5,
        0.25,
        0.25,
    ]
