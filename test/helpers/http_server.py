"""A real server on the loopback address."""

import contextlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
import urllib.error
import urllib.request
from dataclasses import dataclass

import numpy as np
import soundfile
from prometheus_client.parser import text_string_to_metric_families

from test.helpers.processes import TIMEOUT

KEY = "sesame"
BEARER = {"Authorization": f"Bearer {KEY}"}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Served:
    process: subprocess.Popen
    address: str
    log: str

    def ask(self, route, body=None, headers=()):
        """The status, and the content. A dict is sent as JSON."""
        usual = {"Content-Type": "application/json"} if isinstance(body, dict) else {}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            response = _DIRECT.open(
                urllib.request.Request(self.address + route, data, usual | dict(headers)), timeout=TIMEOUT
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


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.ask("/metrics", headers=BEARER)[1])
    samples = [sample for family in families for sample in family.samples if sample.name == f"sockeye_like_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def silence(seconds, kind):
    soundfile.write(file := io.BytesIO(), np.zeros(8000 * seconds, np.int16), 8000, format=kind)
    return "a", file.getvalue()
