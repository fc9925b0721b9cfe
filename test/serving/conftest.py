"""Real servers on the loopback address."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import urllib.error
import urllib.request
from dataclasses import dataclass

import pytest

from test.helpers import runs
from test.helpers.processes import TIMEOUT
from test.helpers.speech import LEARNING, SpeechRun, write_corpus
from test.inference.text.test_real_text import PAIRS, learner

KEY = "sesame"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Served:
    process: subprocess.Popen
    address: str
    log: str

    def ask(self, route, body=None, headers=()):
        """The status, and the content. A dict is sent as JSON."""
        own = {"Content-Type": "application/json"} if isinstance(body, dict) else {}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            response = _DIRECT.open(
                urllib.request.Request(self.address + route, data, own | dict(headers)), timeout=TIMEOUT
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            content = response.read().decode()
            return response.status, json.loads(content) if "json" in response.headers["content-type"] else content

    def translate(self, q, **fields):
        return self.ask("/translate", {"q": q, "source": "en", "target": "de", "api_key": KEY} | fields)

    def read_log_until(self, text):
        while text not in self.log:
            self.log += (line := self.process.stderr.readline())
            assert line, self.log


@contextlib.contextmanager
def serving(flags, before="", until="Ready on"):
    """`before` is code for the server's process."""
    code = f"{before}\nfrom sockeye_like.serve import main\nmain()"
    words, environment = [sys.executable, "-c", code, "--port", "0", *shlex.split(flags)], {"SOCKEYE_LIKE_API_KEY": KEY}
    with subprocess.Popen(
        words, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            served = Served(process, "", "")
            served.read_log_until(until)
            served.address = re.search(r"Listening at (\S+),", served.log)[1]
            yield served
        finally:
            process.kill()


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    run = learner(tmp_path_factory.mktemp("raw"), PAIRS)
    run.train(
        f"{runs.LEARNING} --max-updates 300 --subword bpe --subword-vocab-size 150 --source-lang en --target-lang de"
    )
    return run.folder


@pytest.fixture(scope="session")
def speech_model(tmp_path_factory):
    corpus = write_corpus(tmp_path_factory.mktemp("sung"), 300)
    run = SpeechRun(corpus, corpus / "tones")
    run.train(LEARNING)
    return run.folder


@pytest.fixture(scope="session")
def server(text_model, speech_model):
    limits = "--max-characters 2000 --max-upload-mb 1 --max-audio-seconds 30"
    with serving(f"-m {text_model} {speech_model} {limits}") as served:
        yield served
