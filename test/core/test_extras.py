import re
import tomllib

import pytest

from sockeye_like import UserError, load
from sockeye_like.core import extras
from test.helpers import ROOT, hf_text
from test.helpers.processes import python


def test_the_oldest_versions_are_those_that_the_extras_declare():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    lines = [
        line.replace("-", "_") for name, requirements in declared.items() if name != "dev" for line in requirements
    ]
    assert dict(re.match(r"([\w.]+)>=([\d.]+)", line).groups() for line in lines) == extras.OLDEST_VERSIONS


@pytest.mark.parametrize(
    ("version", "is_old"), [("4.9", True), ("4.9.3", True), ("4.9.4", False), ("4.10.0.dev0+cu13", False)]
)
def test_versions_are_compared_as_numbers(monkeypatch, version, is_old):
    monkeypatch.setattr(extras, "installed_version", lambda _: version)
    if is_old:
        with pytest.raises(UserError, match=rf"ctranslate2 4\.9\.4.* {re.escape(version)} "):
            extras.import_extra("ctranslate2", "export", "It")
    else:
        assert extras.import_extra("ctranslate2", "export", "It").__name__ == "ctranslate2"


def test_a_transformers_that_would_ignore_the_cache_is_refused(run, tmp_path, monkeypatch):
    model = hf_text.build(hf_text.FAMILIES["gpt2"], tmp_path / "gpt2")
    monkeypatch.setattr(extras, "installed_version", {"transformers": "5.17.0"}.get)
    for work in (lambda: load(model), lambda: run.train(f"--finetune {model}")):
        with pytest.raises(UserError, match=r"transformers 5\.27.*5\.17\.0"):
            work()


def test_translation_trains_and_scores_plain_text_without_the_libraries_of_other_jobs(run):
    absent = "av babel chardet filetype jiwer openpyxl polib soundfile soxr transformers".split()
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from sockeye_like.train import main; main()"
    result = python("-c", script, *run.words("--max-updates 1 --decode-and-evaluate 2 --execution eager"))
    assert result.returncode == 0 and None not in run.column("bleu-val") + run.column("rougel-val"), result.stderr
