"""Starting, being busy, failing and stopping."""

import asyncio
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from sockeye_like import load
from sockeye_like.serving.batching import Batcher
from test import runs
from test.pretrained import tiny, tiny_speech
from test.processes import TIMEOUT, wait_until
from test.serving.conftest import serving
from test.serving.test_apis import BEARER, metric
from test.tasks.test_real_text import LINE, TRANSLATION

pytestmark = pytest.mark.xdist_group("serving")

#: Loading and every search wait for a file, and a line with "secret" fails with its own text.
HELD = """
import os, time
from sockeye_like.serving.text_models import TextModel
translate = TextModel.translate
def held(self, kind, lines):
    while not os.path.exists({path!r}):
        time.sleep(0.01)
    if any("secret" in line for line in lines):
        raise KeyError(lines)
    return translate(self, kind, lines)
TextModel.translate = held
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
        assert [one.result() for one in answers[::2]] == [good, good] and answers[1].result()[0] == 500
        log = server.log + "".join(server.process.communicate(timeout=TIMEOUT))
    assert server.process.returncode == 0 and "failed with KeyError" in log
    assert not any(word in log for word in ("my secret", "private", "☃", "dog"))


def test_a_server_that_cannot_split_sentences_says_so(text_model):
    with serving(f"-m {text_model}", "import sys; sys.modules['sentencex'] = None") as server:
        assert "loses sentences. To split them: pip install 'sockeye-like[data]'" in server.log


def test_a_failing_job_spoils_no_other_and_kinds_stay_apart():
    batches = []

    def run(kind, items):
        batches.append(items)
        return [kind / item for item in items]

    async def submit_all():
        batcher = Batcher(run, size=5)
        jobs = (12, [1, 2]), (24, [1]), (12, [0]), (12, [3, 4]), (12, [6])
        return await asyncio.gather(*(batcher.submit(*job) for job in jobs), return_exceptions=True)

    first, other_kind, failure, *rest = asyncio.run(submit_all())
    assert (first, other_kind, rest) == ([12, 6], [24], [[4, 3], [2]]) and isinstance(failure, ZeroDivisionError)
    assert batches[0] == [1, 2, 0, 3, 4] and batches[-2:] == [[1], [6]]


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
        tiny.build(tiny.FAMILIES["nllb"], tmp_path / "nllb"),
        tiny_speech.build("whisper", tmp_path / "whisper"),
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


def test_what_cannot_be_served_is_refused_at_the_start(command, trained, text_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in (
            (f"-m {trained.folder}", "does not know its languages"),
            (f"-m {text_model} {text_model}", "Two models translate en to de"),
            (f"-m {text_model} --source-lang en --target-lang fr", "which language to write"),
            (f"-m {text_model} --sample", "serve takes no --sample"),
            (f"-m {text_model} --port {taken.getsockname()[1]}", "Address already in use"),
        ):
            result = command(f"serve --port 0 {flags}")
            assert result.status == 2 and message in result.err, result.err
