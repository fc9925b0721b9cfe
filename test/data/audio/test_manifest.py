import gzip
import os
import threading

import pytest

from sockeye_like import UserError
from sockeye_like.data.audio.corpora import read_manifest
from test.helpers.processes import python

SAVED = {
    "a.tsv": b'audio\ttext\tstart\tend\nx/a.wav\tsay "h\xc3\xa9", then\t0.5\t2\nb.wav\t007\t\t\n',
    "windows.TSV": b"\xef\xbb\xbfText \tAUDIO\tstart\tend\t\r\n"
    b'"say ""h\xc3\xa9"", then"\tx\\a.wav\t0.5\t2\t\r\n007\tb.wav\t\t\r\n\t\t\r\n',
    "a.csv": b'audio,text,start,end\r\nx/a.wav,"say ""h\xc3\xa9"",\r\nthen",.5,2\r\n,,,\r\nb.wav, 007 ,,',
    "german.csv": b'sep=;\naudio;text;start;end\nx/a.wav;"say ""h\xc3\xa9"", then";0,5;2\nb.wav;007;;\n\n',
    "nemo.json": b'{"audio_filepath": "x/a.wav", "text": "say \\"h\\u00e9\\", then", '
    b'"offset": 0.5, "duration": 1.5, "more": [1]}\n\n'
    b'{"audio_filepath": "b.wav", "text": "007", "duration": 3.21}\n',
}
SAVED["a.tsv.gz"] = gzip.compress(SAVED["a.tsv"])


def read(path, encoding="utf-8"):
    return read_manifest(str(path), encoding, needs_text=True)


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_recordings(tmp_path, text_file, name):
    (tmp_path / "x").mkdir()
    (tmp_path / "x" / "a.wav").touch()
    assert [
        (recording.path, recording.text, recording.start, recording.end)
        for recording in read(text_file(SAVED[name], name))
    ] == [
        (f"{tmp_path}/x/a.wav", 'say "hé", then', 0.5, 2),
        (f"{tmp_path}/b.wav", "007", 0, None),
    ]


def test_a_named_pipe_is_opened_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "nemo.json")
    found = []
    reader = threading.Thread(target=lambda: found.extend(read(pipe)), daemon=True)
    reader.start()
    pipe.write_bytes(SAVED["nemo.json"])
    reader.join(10)
    assert [recording.text for recording in found] == ['say "hé", then', "007"]


def test_a_spreadsheets_unicode_text(text_file):
    path = text_file("audio\ttext\r\na.wav\tпривет\r\n".encode("utf-16"), "a.txt")
    assert read(path)[0].text == "привет"


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.tsv", 'audio\ttext\na.wav\t"Stop!"\n', '"Stop!"'),
        ("a.csv", "sep=|\naudio|text\na.wav|yes, no\n", "yes, no"),
        ("a.tsv", 'audio\ttext\na.wav\t"one\ntwo"\n', "one two"),
        ("a.csv", f"audio,text\na.wav,{'a' * 200_000}\n", "a" * 200_000),
        ("list", "Recordings of May\n\nFile name;Transcript\na.wav;yes\n", "yes"),
        ("a.jsonl", '{"audio": {"path": "a.wav"}, "text": "yes", "speaker": {"text": "no"}}', "yes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_manifest_takes_what_a_corpus_takes(text_file, name, content, text):
    assert [(recording.id, recording.text) for recording in read(text_file(content, name))] == [("a.wav", text)]


@pytest.mark.parametrize(
    ("names", "times"),
    [
        ("start_time,end_time", "61.5,63"),
        ("start,stop", "61.5,63"),
        ("Begin Time (s),End Time (s)", "61.5,63"),
        ("endTime,startTime", "63,61.5"),
        ("start_ms,duration_ms", "61500,1500"),
        ("onset,offset", "61.5,63"),
        ("from,to", '1:01.5,"00:01:03,000"'),
        ("Anfang,Dauer", "61.5,1.5"),
        ("start,end,start_frame", "61.5,63,7"),
    ],
)
def test_the_times_of_a_segment_under_other_names(text_file, names, times):
    (recording,) = read(text_file(f"audio,text,{names}\na.wav,yes,{times}\n", "a.csv"))
    assert (recording.start, recording.end) == (61.5, 63)


@pytest.mark.parametrize(
    ("names", "culprit"),
    [
        ("start_frame,end_frame", "start_frame"),
        ("start,end_sample", "end_sample"),
        ("start,length", "length"),
        ("t0,t1", "t0"),
        ("speaker,timestamp", "timestamp"),
    ],
)
def test_times_that_are_not_understood_are_refused(text_file, names, culprit):
    with pytest.raises(UserError, match=f"'{culprit}'.*'{culprit}'.* start and end"):
        read(text_file(f"audio,text,{names}\na.wav,yes,100,200\n", "a.csv"))


def test_other_columns_are_told(text_file, caplog):
    (recording,) = read(text_file("audio,text,timestamp,clean_text\na.wav,Yes,2024-01-31 10:00,yes\n", "a.csv"))
    assert (recording.text, recording.end) == ("Yes", None)
    assert [entry.levelname for entry in caplog.records if "not 'clean_text'" in entry.message] == ["WARNING"]


def test_common_voice_with_a_quote_that_never_closes(tmp_path, text_file):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips" / "a.mp3").touch()
    first, second = read(text_file('client_id\tpath\tsentence\n7\ta.mp3\t"Hello\n8\tb.mp3\tthere"\n', "train.tsv"))
    assert (first.path, first.id, first.text, second.text) == (f"{tmp_path}/clips/a.mp3", "a.mp3", '"Hello', 'there"')


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "audio\ttext\na\tb\nc\td\te\n", "line 3: 3 .* 2"),
        ("a.tsv", "audio\ttext\na\n", "line 2: 1 columns"),
        ("a.tsv", "a.wav\tyes\n", r"audio and text.*'a\.wav', 'yes'"),
        ("a.tsv", "audio\twords\na\tb\n", "'words'.* text"),
        ("a.tsv", "audio\ttext\ttext\na\tb\tc\n", "line 2: .*'text', 'text'"),
        ("a.tsv", "audio\ttext\ra\tb\nc\td\n", "CR alone"),
        ("a.csv", 'audio,text\na,b\nc,"open\nd,e\n', "line 3: "),
        ("a.csv", "audio,text\n,b\n", "line 2: audio"),
        ("a.csv", "audio,text,start\na,b,soon\n", "line 2: start.*'soon'"),
        ("a.csv", "audio,text,start,end\na,b,2,1\n", "line 2: .* 1 .* 2"),
        ("a.json", '[{"audio": "a"}]', "line 1: .*object"),
        ("a.jsonl", '{"audio": "a", "text": ["b"]}', 'line 1: "text"'),
        ("a.jsonl", "[" * 100_000, "line 1: .*JSON"),
        ("a.wav", "", r"a\.wav.*--input"),
        ("a.po", 'msgid "a"\nmsgstr "b"', r"a\.po.*recordings"),
        ("a.csv", 'audio,text,start_ms\na,b,"1,500"\n', "line 2: start_ms.*'1,500'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_is_named(text_file, name, content, message):
    with pytest.raises(UserError, match=message):
        read(text_file(content, name))


def test_evaluating_against_a_manifest_needs_no_extra(text_file):
    manifest, hypotheses = text_file("audio\ttext\na.wav\tyes\n", "a.tsv"), text_file("yes\n", "hypotheses")
    without_extra = "import sys; sys.modules.update(av=None, soundfile=None, soxr=None)"
    script = f"{without_extra}; from sockeye_like.evaluate import main; main()"
    ended = python("-c", script, "-r", str(manifest), "-i", str(hypotheses), "--metrics", "chrf")
    assert ended.returncode == 0, ended.stderr
