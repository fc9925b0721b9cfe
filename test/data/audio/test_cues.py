"""Subtitles beside a recording as its transcript."""

import random

import numpy as np
import pytest
import soundfile

from sockeye_like import UserError
from sockeye_like.core.results import Word
from sockeye_like.data.audio.corpora.cues import read_cues
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.inference.speech.subtitles import subtitle_lines

SRT = """1
00:00:01,000 --> 00:00:03,000
<i>It began</i>
{\\an8}in

2
00:00:03,200 --> 00:00:04,500 X1:10
1999

3
00:00:04,500 --> 00:00:05,000
- Really?
- Yes, at -5 & 3 < 4.
4
00:00:05,100 --> 00:00:07,000
[music] ♪

5
00:00:38,5 --> 00:00:45,000
The end
"""
VTT = """WEBVTT - a talk
Kind: captions

NOTE made at 10:00

first
00:01.000 --> 00:03.000 align:start
<v Anna>It <00:01.500><c.red>began</c> in

NOTE
not spoken

00:38.500 --> 00:45.000
(sighs)
The end

00:03.200 --> 00:04.500
1999

00:04.500 --> 00:05.000
&gt;&gt; Really?
- Yes, at -5 &amp; 3 &lt; 4.
"""
SEGMENTS = [(1.0, 5.0, "It began in 1999 Really? Yes, at -5 & 3 < 4."), (38.5, 40.0, "The end")]


@pytest.fixture
def talk(tmp_path):
    """Forty seconds, in which the level tells the time."""
    soundfile.write(path := tmp_path / "talk.wav", np.arange(40 * 8000) / (80 * 8000), 8000)
    return path


def segments(path, **options):
    return [
        (row.start, row.end, row.text) for row in Manifest.read([str(path)], RecordingOptions(**options)).recordings
    ]


@pytest.mark.parametrize(("name", "text"), [("talk.srt", SRT), ("talk.wav.SRT", SRT), ("talk.en-US.vtt", VTT)])
@pytest.mark.parametrize(("codec", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_long_recording_is_cut_at_the_ends_of_sentences(talk, name, text, codec, ending):
    talk.with_name(name).write_text(text, codec, newline=ending)
    assert segments(talk.parent) == SEGMENTS
    talk.with_name("all.tsv").write_text("audio\ttext\ntalk.wav\tall of it\n")
    assert segments(talk.with_name("all.tsv")) == SEGMENTS
    assert [row[:2] for row in segments(talk.parent, max_duration=3)] == [(1, 3), (3.2, 5), (38.5, 40)]


def test_a_segment_is_prepared_with_its_own_sound(talk, command, tmp_path_factory):
    talk.with_suffix(".srt").write_text(SRT)
    talk.with_suffix(".txt").write_text("All of it, without times.")
    folder = tmp_path_factory.mktemp("prepared")
    assert command(f"prepare_data --task speech --manifest {talk.parent} -o {folder}").status == 0
    corpus = SpeechCorpus.open(folder)
    assert corpus.lengths.tolist() == pytest.approx([400, 150], abs=3) and not corpus.info.dropped


def test_a_short_recording_stays_whole(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(8000), 8000)
    (tmp_path / "a.srt").write_text("1\n0:00:00,0 --> 0:00:00,4\n你好，\n世界\n\n2\n0:00:00,5 --> 0:00:01,0\nOK\n")
    assert segments(tmp_path) == [(0, None, "你好，世界 OK")]


def test_the_language_chooses_among_subtitles(talk):
    for code in ("en", "de"):
        talk.with_name(f"talk.{code}.srt").write_text(f"1\n00:00:01,000 --> 00:00:02,000\n{code}\n")
    assert segments(talk.parent, source_lang=("en",)) == [(1, 2, "en")]
    assert segments(talk.parent, source_lang=("en",), target_lang=("German",)) == [(1, 2, "de")]
    with pytest.raises(UserError, match="de and en.*--source-lang"):
        segments(talk.parent)
    with pytest.raises(UserError, match="no transcripts in fr"):
        segments(talk.parent, target_lang=("fr",))
    talk.with_name("talk.br.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nDemat\n")
    assert segments(talk.parent, source_lang=("br",)) == [(1, 2, "Demat")]


@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        (
            [(1, 2.99, " \none"), (2.99, 3, "one\n "), (3, 5, "one\ntwo"), (5, 6, "No."), (6, 7, "No.")],
            [(1, 2.99, "one"), (3, 5, "two"), (5, 6, "No."), (6, 7, "No.")],
        ),
        ([(1, 2, "a\nb"), (2.001, 3, "a\nb\nc"), (3, 4, "b\nc\nd")], [(1, 2, "a b"), (2.001, 3, "c"), (3, 4, "d")]),
        ([(1, 2, "<u>a</u> b"), (2, 3, "a b"), (3, 4, "a <u>b</u>")], [(1, 4, "a b")]),
        ([(1, 2, "a"), (1, 2, "a")], [(1, 2, "a")]),
        ([], []),
    ],
)
def test_what_stays_on_the_screen_is_said_once(text_file, cues, expected):
    text = "".join(f"\n00:{start:06.3f} --> 00:{end:06.3f}\n{text}\n" for start, end, text in cues)
    assert [
        cue[:3] for cue in read_cues(str(text_file(f"WEBVTT\nKind: captions\n{text}", "a.vtt")), "utf-8")
    ] == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.srt", "{0}\n1999\n\n{0}\nb\n"),
        ("a.srt", "1\n\n{0}\n\n1999\n\n\n2\n\n{0}\n\nb\n"),
        ("a.srt", "1\n{0}\n1999\n\n\u200f2\n\u200f{0}\n\u202bb\u202c"),
        ("a.srt", "WEBVTT\n\none\n{0}\n1999\n\nNOTE c\n\ntwo\n{0}\nb\n"),
        ("a.vtt", "WEBVTT\n \n1\n{0}\n1999\n \n2\n{0}\nb\n \nNOTE c"),
        ("a.vtt", "WEBVTT\n\n\n{0}\n\n1999\n\n\n{0}\n\nb"),
    ],
)
def test_where_the_text_of_a_cue_ends(text_file, name, text):
    path = text_file(text.format("00:00:01.000 --> 00:00:02.000"), name)
    assert [cue.text for cue in read_cues(str(path), "utf-8")] == ["1999", "b"]


def test_a_recording_that_states_too_short_a_length(talk):
    content = bytearray(talk.read_bytes())
    content[4:8], content[40:44] = (36 + 35 * 16000).to_bytes(4, "little"), (35 * 16000).to_bytes(4, "little")
    talk.write_bytes(content)
    talk.with_suffix(".srt").write_text(SRT)
    assert segments(talk.parent) == SEGMENTS


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_our_own_subtitles_are_read_back(kind, text_file):
    chance, texts = random.Random(0), ["12", "<b>", "a-->b", "R&D", "Öl", "x"]
    cues = [[Word(text=chance.choice(texts), start=3700.0 * n, end=3700.0 * n + 2)] for n in range(30)]
    path = text_file("".join(f"{line}\n" for line in subtitle_lines(cues, kind)), f"a.{kind}")
    expected = [(word.start, word.end, word.text) for (word,) in cues]
    assert [cue[:3] for cue in read_cues(str(path), "utf-8")] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n00:00:01 --> soon\nHi\n", "line 2: a cue's times"),
        ("1\n00:00:02,000 --> 00:00:01,000\nHi\n", "line 2: this cue ends before"),
        ("1\n01:00:01,000 --> 01:00:02,000\nHi\n", "line 2.*lasts only 40"),
        ("1\n00:00:01:12 --> 00:00:02:05\nHi\n", "line 2: a cue's times"),
        ("1\n0:0:1,0 --> 0:0:2,0\nHi\n\n2\n00: 00: 03,000 -> 00: 00: 04,000\nBye\n", "line 6: a cue's times"),
        ("1\n0:0:1,0 --> 0:0:2,0\nHi\n\n2 00:00:03,000 --> 00:00:04,000\nBye\n", "line 5: a cue's times"),
        ("Just words.\n", "no cues"),
    ],
)
def test_bad_subtitles_are_refused_with_their_line(talk, text, message):
    talk.with_suffix(".srt").write_text(text)
    with pytest.raises(UserError, match=message):
        segments(talk.parent)


@pytest.mark.parametrize(
    "said",
    [
        {"JOHN: Hi.": "Hi.", "- DR. LEE (on radio):\nAt 10:30.": "At 10:30.", "He said: no.": "He said: no."},
        {"Ana de Souza: Note: it works.": "Note: it works.", "李明：好。": "好。", "and so on": "and so on"},
        {"One thing: it works.": "One thing: it works."},
        {"[SPEAKER_00]: Hi.": "Hi.", "SPEAKER_01: Hi. - Yes. >> No.": "Hi. Yes. No.", "—Hola": "Hola"},
        {"[door\nslams] a": "a", "<i>(laughs)</i> b": "b", "c\n(all of it) d\n- (sighs)": "c (all of it) d"},
        {"a<br />b\\Nc\\hd": "a b c d", "<ruby>漢<rp>(</rp><rt>かん</rt><rp>)</rp></ruby>\n「字」": "漢「字」"},
    ],
)
def test_names_sounds_and_markup_are_not_spoken(tmp_path, said):
    cues = (f"{number}\n00:00:0{number},000 --> 00:00:0{number},900\n{text}\n\n" for number, text in enumerate(said))
    (path := tmp_path / "talk.srt").write_text("".join(cues), "utf-8")
    assert [cue.text for cue in read_cues(str(path), "utf-8")] == list(said.values())
