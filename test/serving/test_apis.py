"""The two APIs through their own client libraries, beside what the commands give."""

import re
import urllib.error
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
from libretranslatepy import LibreTranslateAPI
from openai.types.audio import TranscriptionVerbose

from sockeye_like import load
from test.helpers.http_server import BEARER, KEY, metric, silence
from test.helpers.media import encode
from test.helpers.raw_text import LINE, PAIRS, TRANSLATION

pytestmark = pytest.mark.xdist_group("serving")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def transcribe(server, speech_model):
    def ask(file=speech_model.parent / "val" / "0.wav", key=KEY, **fields):
        with openai.OpenAI(base_url=f"{server.address}/v1", api_key=key, max_retries=0) as client:
            return client.audio.transcriptions.create(file=file, **{"model": "whisper-1", **fields})

    return ask


def test_libretranslates_client(server):
    client = LibreTranslateAPI(server.address, KEY)
    assert client.translate(LINE, "en", "de") == TRANSLATION
    assert client.translate(LINE, "en-US", "de-DE") == TRANSLATION
    assert client.languages() == [
        {"code": "en", "name": "English", "targets": ["de"]},
        {"code": "de", "name": "German", "targets": []},
    ]
    with pytest.raises(urllib.error.HTTPError, match="403"):
        LibreTranslateAPI(server.address, "wrong").translate(LINE, "en", "de")


def test_lists_lines_alternatives_and_detection(server, text_model):
    assert server.translate([f"\ufeff{LINE}\r\n\n{LINE} {LINE}\n", ""]) == (
        200,
        {"translatedText": [f"{TRANSLATION}\r\n\n{TRANSLATION} {TRANSLATION}\n", ""]},
    )
    best, *others = (hypothesis.text for hypothesis in load(text_model).nbest([LINE], 3)[0])
    assert server.translate(LINE, source="auto", alternatives=2)[1] == {
        "translatedText": best,
        "alternatives": others,
        "detectedLanguage": {"confidence": 0, "language": "en"},
    }


def test_a_request_keeps_its_indentation_brings_its_terms_and_is_told_of_faults(server):
    assert server.translate(f"  {LINE}\n```\n{LINE}\n```")[1] == {
        "translatedText": f"  {TRANSLATION}\n```\n{LINE}\n```"
    }
    for glossary in ({"dog": "Köter"}, '{"dog": "Köter"}'):
        assert "Köter" in server.translate(LINE, glossary=glossary)[1]["translatedText"]
    assert [server.translate(LINE, glossary=wrong)[0] for wrong in (["dog"], {"dog": 1}, {"dog": " "}, "{")] == [
        400
    ] * 4
    assert server.translate([LINE, "The dog has seen a" + " bird" * 40 + " bird."])[1]["faults"] == [[], ["omission"]]


def test_a_form_is_utf_8_with_or_without_percent_encoding(server):
    text = f"{LINE} https://example.org/größe"
    expected = server.translate(text)
    assert "größe" in expected[1]["translatedText"]
    for spelling in (text, urllib.parse.quote_plus(text)):
        assert server.ask("/translate", f"source=en&target=de&q={spelling}".encode(), BEARER) == expected


def test_a_page_keeps_its_scripts_and_its_markup(server):
    kept = "<script>\n// the dog\nrun();\n</script>", "<pre>The dog\n  has</pre>", '<p\n class="dog">'
    page = f"{kept[0]}\n  {kept[2]}\nThe dog has\nseen a bird.\n</p>{kept[1]}"
    translated = server.translate(page, format="html")[1]["translatedText"]
    assert translated == f"{kept[0]}\n  {kept[2]}\n{TRANSLATION}\n</p>{kept[1]}"


def test_requests_at_once_are_batched_and_each_gets_its_own(server, text_model, command, text_file):
    lines = [f"{source} {{{number}}}" if number % 5 == 0 else source for number, (source, _) in enumerate(PAIRS[:64])]
    expected = command(f"translate -m {text_model} -i {text_file(chr(10).join(lines))}").lines
    before = metric(server, "batch_size_count", kind="text"), metric(server, "requests_total", status="200")
    with ThreadPoolExecutor(32) as pool:
        assert [answer["translatedText"] for _, answer in pool.map(server.translate, lines)] == expected
    assert metric(server, "batch_size_count", kind="text") - before[0] < len(lines)
    assert metric(server, "requests_total", status="200") - before[1] == len(lines)
    assert metric(server, "requests_in_progress") == 0 and server.ask("/metrics")[0] == 401


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"q": ""}, "missing q"),
        ({"target": None}, "missing target"),
        ({"q": [1]}, "strings"),
        ({"source": {"a": 1}}, "source"),
        ({"q": "\ud800"}, "surrogate"),
        ({"q": "a" * 2001}, "2,000"),
        ({"q": [""] * 2001}, "2,000"),
        ({"target": "fr"}, "en to de"),
        ({"target": "\ud800"}, "en to de"),
        ({"format": "pdf"}, "format"),
        ({"alternatives": "some"}, "alternatives"),
    ],
)
def test_a_bad_request_gets_its_cause(server, fields, message):
    status, answer = server.translate(**{"q": LINE} | fields)
    assert status == 400 and message in answer["error"]


def test_bad_bodies(server):
    as_json = {"Content-Type": "application/json"}
    for body, headers, status in (
        (b"[1]", as_json, 400),
        (b"[" * 20000, as_json, 400),
        (b"\xff{", as_json, 400),
        (b"q", {"Content-Type": "multipart/form-data; boundary=b"}, 400),
        (b"source=en&target=de&q=caf\xe9", {}, 400),
        (b"source=en&target=de&q=caf%E9", {}, 400),
        (b"source=en&target=de&q=one&q=two", {}, 400),
        (b"q=" + b"a" * 30000, {}, 413),
        (iter([b"q="] + [b"a" * 1000] * 30), {}, 413),
    ):
        assert server.ask("/translate", body, headers | BEARER)[0] == status, headers


def test_openais_client(transcribe, speech_model, command, tmp_path):
    path = speech_model.parent / "val" / "0.wav"
    line = f"transcribe -m {speech_model} {path}"
    (text,) = command(line).lines
    assert text and transcribe(language="en", temperature=0).text == text
    for kind in ("text", "srt", "vtt"):
        assert transcribe(response_format=kind) == command(f"{line} --output-type {kind}").out
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"], language="en")
    assert verbose.language == "english"
    TranscriptionVerbose.model_validate(verbose.to_dict(), strict=True)
    assert (
        " ".join(word.word for word in verbose.words) == " ".join(segment.text for segment in verbose.segments) == text
    )
    assert verbose.duration == pytest.approx(soundfile.info(path).duration)
    encode(tmp_path / "call.m4a", *soundfile.read(path, dtype="float32"), "aac")
    assert [transcribe(tmp_path / "call.m4a").text] == load(speech_model).transcribe([tmp_path / "call.m4a"])


def test_a_recording_of_exactly_the_longest_length_is_accepted(transcribe, tmp_path):
    encode(tmp_path / "padded.m4a", np.zeros(30 * 22050, np.float32), 22050, "aac")
    for file in (silence(30, "FLAC"), tmp_path / "padded.m4a"):
        answer = transcribe(file, response_format="verbose_json", language="en-US")
        assert answer.duration == pytest.approx(30, abs=0.1) and answer.language == "english"


def test_bad_recordings_and_fields(transcribe, server, speech_model):
    path = speech_model.parent / "val" / "0.wav"
    for fields, status, message in (
        ({"key": "wrong"}, 401, "key"),
        ({"file": ("a.wav", b"not audio")}, 400, "^The recording.*no audio"),
        ({"file": ("a.wav", b"")}, 400, "^The recording"),
        (
            {"file": ("a.m3u8", f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n".encode())},
            400,
            "no audio",
        ),
        ({"file": ("a.ffconcat", f"ffconcat version 1.0\nfile {path}\n".encode())}, 400, "no audio"),
        ({"file": silence(31, "FLAC")}, 413, "30 seconds"),
        ({"prompt": "names"}, 400, "prompt"),
        ({"temperature": 0.5}, 400, "temperature"),
        ({"stream": True}, 400, "stream"),
        ({"timestamp_granularities": ["word"]}, 400, "verbose_json"),
    ):
        with pytest.raises(openai.APIStatusError) as caught:
            transcribe(**fields)
        assert caught.value.status_code == status and re.search(message, caught.value.body["message"]), fields
    status, answer = server.ask("/v1/audio/transcriptions", f"file={path}&model=tones".encode(), BEARER)
    assert status == 400 and "uploaded" in answer["error"]["message"]
    assert server.ask("/v1/audio/transcriptions", b"", BEARER | {"Content-Length": str(2**20 + 1)})[0] == 413
    assert [model["id"] for model in server.ask("/v1/models")[1]["data"]] == ["tones"]
