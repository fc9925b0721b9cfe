"""Starting, being busy, failing and stopping."""

import asyncio
import contextlib
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from starlette.applications import Starlette

from sockeye_like import UserError, load
from sockeye_like.config.reading import read_settings
from sockeye_like.inference.text.requests import Request
from sockeye_like.serving.batching import Batcher
from sockeye_like.serving.gate import Gate
from sockeye_like.serving.libretranslate import LibreTranslate
from sockeye_like.serving.options import ServeSettings
from sockeye_like.serving.text_models import ServedTextModel
from test.helpers import hf_speech, hf_text, runs
from test.helpers.http_server import BEARER, KEY, metric, serving, silence
from test.helpers.processes import TIMEOUT, wait_until
from test.helpers.raw_text import LINE, TRANSLATION

pytestmark = pytest.mark.xdist_group("serving")

#: Loading and every search wait for a file, and a line with "secret" fails with its own text.
HELD = """
import os, time
from sockeye_like.serving.text_models import ServedTextModel
translate = ServedTextModel.translate
def held(self, kind, lines, *more):
    while not os.path.exists({path!r}):
        time.sleep(0.01)
    if any("secret" in line.text for line in lines):
        raise KeyError(lines)
    return translate(self, kind, lines, *more)
ServedTextModel.translate = held
"""


def test_loading_a_full_queue_a_failure_and_sigterm(text_model, tmp_path):
    go = tmp_path / "go"
    with (
        serving(f"-m {text_model} --max-queue 3", HELD.format(path=str(go)), "Listening") as server,
        ThreadPoolExecutor() as pool,
    ):
        assert server.address.startswith("http://127.0.0.1:")
        assert server.ask("/health") == (503, {"status": "loading"}) and server.translate(LINE)[0] == 503
        go.touch()
        server.read_log_until("Ready on")
        assert server.ask("/health") == (200, {"status": "ok"})
        assert server.ask("/translate?q=private+%E2%98%83+words&source=en&target=de", b"", BEARER)[0] == 200
        go.unlink()
        answers = [pool.submit(server.translate, text) for text in (LINE, "my secret", LINE)]
        wait_until(lambda: metric(server, "requests_in_progress") == 3)
        assert server.translate(LINE)[0] == 503
        server.process.send_signal(signal.SIGTERM)
        server.read_log_until("Stopping")
        server.process.send_signal(signal.SIGTERM)
        go.touch()
        good = 200, {"translatedText": TRANSLATION}
        assert [answer.result() for answer in answers[::2]] == [good, good] and answers[1].result()[0] == 500
        log = server.log + "".join(server.process.communicate(timeout=TIMEOUT))
    assert server.process.returncode == 0 and "failed with KeyError" in log
    assert not any(word in log for word in ("my secret", "private", "☃", "dog"))


#: A search's steps go on until the file "go" exists. The file "searches" has a line as each begins and ends.
ENDLESS = """
import os, time
from sockeye_like.serving import gate
from sockeye_like.families.asr.recognizer import AsrDecoder
from sockeye_like.inference.text.torch_engine import TorchEngine
gate.SECONDS_FOR_A_BODY = gate.SECONDS_AFTER_A_STOP = 1e6
def endless(search):
    def wrapped(*arguments):
        with open("{folder}/searches", "a", buffering=1) as log:
            log.write("begun\\n")
            try:
                while not os.path.exists("{folder}/go"):
                    arguments[-1]()
                    time.sleep(0.01)
                return search(*arguments)
            finally:
                log.write("ended\\n")
    return wrapped
TorchEngine.search, AsrDecoder.decode = endless(TorchEngine.search), endless(AsrDecoder.decode)
"""
TEXT = "/translate", "application/json", json.dumps({"q": LINE, "source": "en", "target": "de"}).encode()
FORM = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%b\r\n--b--\r\n'
SPEECH = "/v1/audio/transcriptions", "multipart/form-data; boundary=b", FORM % silence(1, "WAV")[1]


def send(server, route, media_type, body, key=KEY, withheld=0):
    """The open connection of a request that lacks its last `withheld` bytes."""
    connection = socket.create_connection(("127.0.0.1", int(server.address.rpartition(":")[2])), TIMEOUT)
    head = f"POST {route} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\nContent-Type: {media_type}\r\n"
    connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body[: len(body) - withheld])
    return connection


def status_on(connection):
    with connection.makefile("rb") as answer:
        return int(answer.readline().split()[1])


def test_clients_that_leave_or_never_finish_hold_up_nothing(text_model, speech_model, tmp_path):
    go, searches = tmp_path / "go", tmp_path / "searches"
    go.touch()
    flags = f"-m {text_model} {speech_model} --max-queue 3"
    with serving(flags, ENDLESS.format(folder=tmp_path)) as server, contextlib.ExitStack() as stack:
        go.unlink()
        for request in (TEXT, SPEECH):
            searches.write_text("")
            with send(server, *request):
                wait_until(searches.read_text)
                with send(server, *request), send(server, *request):
                    wait_until(lambda: metric(server, "requests_in_progress") == 3)
                wait_until(lambda: metric(server, "requests_in_progress") == 1)
            wait_until(lambda: "ended" in searches.read_text())
            go.touch()
            with send(server, *request) as staying:
                assert status_on(staying) == 200
            go.unlink()
            assert searches.read_text().count("begun") == 2
        assert metric(server, "requests_total", status="499") == 6

        go.touch()
        strangers = [stack.enter_context(send(server, *request, "wrong", 5)) for request in [TEXT, SPEECH] * 4]
        slow = stack.enter_context(send(server, *TEXT, withheld=5))
        assert server.translate(LINE) == (200, {"translatedText": TRANSLATION})
        assert metric(server, "requests_in_progress") == 0
        server.process.send_signal(signal.SIGTERM)
        assert list(map(status_on, strangers)) == [503, 401] * 4
        slow.sendall(TEXT[2][-5:])
        assert status_on(slow) == 200
        log = "".join(server.process.communicate(timeout=TIMEOUT))
    assert server.process.returncode == 0 and "Traceback" not in log and "failed" not in log


@pytest.mark.parametrize(("sizes", "expected"), [((1, 3), ["ab", "a"]), ((3, 1), ["ab"]), ((1, 4), ["a"])])
def test_a_batch_starts_again_without_a_job_that_was_most_of_its_work(sizes, expected):
    batches, begun, cancelled = [], threading.Event(), threading.Event()

    def run(_, items, at_each_step):
        batches.append("".join(items))
        begun.set()
        cancelled.wait(TIMEOUT)
        at_each_step()
        return [item.upper() for item in items]

    async def leave():
        batcher = Batcher(run, size=4)
        staying, leaving = (asyncio.create_task(batcher.submit(0, *job)) for job in zip("ab", sizes, strict=True))
        await asyncio.to_thread(begun.wait, TIMEOUT)
        leaving.cancel()
        cancelled.set()
        return await staying, await batcher.submit(0, "c", 1)

    assert asyncio.run(leave()) == (["A"], ["C"]) and batches == [*expected, "c"]


def test_a_failing_job_spoils_no_other_and_kinds_stay_apart():
    batches = []

    def run(kind, items, _):
        batches.append(items)
        return [kind / item for item in items]

    async def submit_all():
        batcher = Batcher(run, size=5)
        jobs = (12, [1, 2]), (24, [1]), (12, [0]), (12, [3, 4]), (12, [6])
        return await asyncio.gather(*(batcher.submit(*job, len(job[1])) for job in jobs), return_exceptions=True)

    first, other_kind, failure, *rest = asyncio.run(submit_all())
    assert (first, other_kind, rest) == ([12, 6], [24], [[4, 3], [2]]) and isinstance(failure, ZeroDivisionError)
    assert batches[0] == [1, 2, 0, 3, 4] and batches[-2:] == [[1], [6]]


@pytest.mark.long
def test_tags_exports_and_several_directions(command, tmp_path):
    for part in ("train", "val"):
        for code, word in (("de", "Hund"), ("fr", "chien")):
            (tmp_path / f"{part}.{code}.src").write_text(f"<2{code}> dog\n" * 8)
            (tmp_path / f"{part}.{code}.trg").write_text(f"{word}\n" * 8)
    tagged = runs.Run(tmp_path, tmp_path / "tagged")
    sides = (f"-{side[0]} {tmp_path}/train.de.{side} {tmp_path}/train.fr.{side}" for side in ("src", "trg"))
    tagged.train(
        f"{' '.join(sides)} -vs {tmp_path}/val.de.src -vt {tmp_path}/val.de.trg --language-tag source --source-lang en "
        "--target-lang de fr --max-updates 40 --checkpoint-interval 40"
    )
    published, whisper = (
        hf_text.build(hf_text.FAMILIES["nllb"], tmp_path / "nllb"),
        hf_speech.build("whisper", tmp_path / "whisper"),
    )
    assert command(f"export -m {published} -o {tmp_path}/fast --source-lang de --target-lang fr").status == 0
    assert command(f"export -m {whisper} -o {tmp_path}/ears").status == 0
    with serving(f"-m {tagged.folder} {tmp_path}/fast {tmp_path}/ears --max-output-length 5") as server:
        assert [server.translate("dog", target=code)[1]["translatedText"] for code in ("de", "fr")] == ["Hund", "chien"]
        german = "Der Hund hat heute einen kleinen Vogel gesehen."
        answer = server.translate(german, source="auto", target="fr")[1]
        assert [answer["translatedText"]] == load(tmp_path / "fast").translate([german], max_output_length=5)
        assert answer["detectedLanguage"]["language"] == "de" and answer["detectedLanguage"]["confidence"] > 90
        assert server.ask("/v1/models")[1]["data"][0]["id"] == "ears"


@pytest.mark.long
def test_models_of_one_pair_are_chosen_by_name_and_take_their_prompts_fields(tmp_path):
    folders = [hf_text.build(hf_text.FAMILIES["qwen3"], tmp_path / name, seed) for seed, name in enumerate("ab")]
    prompt, lines = "{style} {previous} {source}", ["a dog.", "the cat."]
    flags = f"{hf_text.ENGLISH_TO_GERMAN} --prompt '{prompt}' --max-output-length 4 --retry false"
    with serving(f"-m {folders[0]} {folders[1]} {flags}") as server:
        assert server.ask("/languages")[1][0]["models"] == {"de": ["a", "b"]}
        for folder, choice in zip(folders, ({}, {"model": "b"}), strict=True):
            model = load(folder, source_lang="en", target_lang="de", prompt=prompt)
            expected = model.translate(lines, fields={"style": "red"}, max_output_length=4, retry=False)
            assert server.translate(lines, style="red", **choice)[1]["translatedText"] == expected
        for fields, message in (({"model": "c", "style": "red"}, "There is a, b"), ({}, 'no "style"')):
            status, answer = server.translate(lines, **fields)
            assert status == 400 and message in answer["error"]


def test_a_request_with_a_faulty_term_fails_alone(text_model):
    settings = read_settings(ServeSettings, "serve", ["-m", str(text_model)])
    model = ServedTextModel(str(text_model), ("en", "de"), settings, torch.device("cpu"))
    failed, (good,) = model.translate(1, [Request(LINE, glossary={"dog": " "}), Request(LINE)])
    assert good.text == TRANSLATION and isinstance(failed, UserError) and "blank" in str(failed)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("en-US zh-Hans", "en zh"),
        ("EN zh_CN", "en zh"),
        ("eng_Latn zh-TW", "en zh-Hant"),
        ("zh-Hant en-GB", "zh en"),
        ("en pt", "en pt"),
        ("en pt-br", "en pt-BR"),
        ("en pt-PT", "en pt"),
        ("de pt", "de pt-BR"),
        ("de pt-PT", None),
        ("de zh-Hant", None),
    ],
)
def test_a_variant_of_a_language_finds_the_nearest_model_that_writes_it(wanted, expected):
    api = LibreTranslate(Starlette(), Gate("", 1), ServeSettings(), 1)
    served = ["en zh-Hant", "en zh", "zh en", "en pt-BR", "en pt", "de pt-BR", "de zh"]
    api.models = dict.fromkeys(tuple(pair.split()) for pair in served)
    with contextlib.nullcontext() if expected else pytest.raises(UserError, match=wanted.lower().replace(" ", " to ")):
        assert " ".join(api._direction(dict(zip(("source", "target"), wanted.split(), strict=True)), [])[0]) == expected


@pytest.mark.long
def test_what_cannot_be_served_is_refused_at_the_start(command, trained, text_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in (
            (f"-m {trained.folder}", "--source-lang"),
            (f"-m {text_model} {text_model}", "en to de"),
            (f"-m {text_model} --source-lang en --target-lang fr", "--language-tag"),
            (f"-m {text_model} --sample", "--sample"),
            (f"-m {text_model} --port {taken.getsockname()[1]}", "--port"),
        ):
            result = command(f"serve --port 0 {flags}")
            assert message in result.error
