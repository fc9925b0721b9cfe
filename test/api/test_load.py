import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sockeye_like import Translation, UserError, load


def test_lists_in_and_typed_results_out(trained):
    model = load(trained.folder)
    assert model.translate(["a b c", ""]) == ["B C A", ""] and model.translate([]) == model.score([], []) == []
    (found,) = model.nbest(["a b c"], 8)
    assert len(found) == 8 and found[0] == Translation(text="B C A", score=found[0].score, tokens=("B", "C", "A"))
    scores = model.score(["a b c"] * 8, [hypothesis.text for hypothesis in found])
    assert scores == pytest.approx([hypothesis.score for hypothesis in found], abs=1e-4)


def test_only_a_setting_without_effect_is_warned_of(trained, caplog):
    model = load(trained.folder)
    assert model.translate(["a b"], greedy=True) and model.nbest(["a b"], 8) and model.score(["a b"], ["B A"])
    assert not caplog.records
    load(trained.folder, restrict_lexicon_topk=5).translate(["a b"], seed=3)
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2
    assert "--restrict-lexicon-topk" in caplog.text and "--seed" in caplog.text


@pytest.mark.parametrize("engine", ["torch", "ctranslate2"])
def test_several_threads(trained, engine):
    model, lines = load(trained.folder, engine=engine), (trained.corpus / "val.src").read_text().splitlines()

    def work(count):
        sampling = {"sample": 0, "seed": count, "temperature": 2} if engine == "torch" and count % 2 else {}
        return model.translate(lines[:count], **sampling), model.score(lines[:count], lines[:count])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 17))) == list(map(work, range(1, 17)))


def test_mistakes(trained):
    model = load(trained.folder)
    for call, message in [
        (lambda: model.translate("a b"), "list"),
        (lambda: model.translate(["a", None]), "2.*None"),
        (lambda: model.translate(["a"], beam=2), "beam_size"),
        (lambda: model.score(["a"], []), r"\b1\b.*\b0\b"),
        (lambda: load(trained.folder, engine="onnx"), "torch.*ctranslate2"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_damaged_folders(trained, tmp_path):
    def refusal(name, change):
        folder = shutil.copytree(trained.folder, tmp_path / str(len(list(tmp_path.iterdir()))))
        change(folder / name)
        with pytest.raises(UserError) as caught:
            load(folder)
        return str(caught.value)

    assert "params.best" in refusal("params.best", lambda path: torch.save({"a": Trap(tmp_path / "sprung")}, path))
    assert not (tmp_path / "sprung").exists()
    assert "damaged" in refusal("params.best", lambda path: os.truncate(path, 999))
    assert "params.best" in refusal("params.best", lambda path: torch.save({"a": torch.ones(1)}, path))
    assert "format 4" in refusal("config", lambda path: path.write_text("format: 4"))
    assert "damaged" in refusal("config", lambda path: path.write_text("format: 1"))
    assert "damaged" in refusal("config", lambda path: path.write_text("[" * 1000))
    assert "vocab.trg.0.json" in refusal("vocab.trg.0.json", os.remove)


def test_a_bug_is_not_taken_for_a_damaged_file(trained, tmp_path, monkeypatch):
    def bug(*_, **__):
        raise AttributeError("our own mistake")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", bug)
        with pytest.raises(AttributeError, match="our own mistake"):
            load(trained.folder)
    monkeypatch.setattr("sockeye_like.families.transformer.config.ModelShape", bug)
    with pytest.raises(AttributeError, match="our own mistake"):
        load(trained.folder)
    unchecked = shutil.copytree(trained.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("checksums.sha256"))
    with pytest.raises(UserError, match=r"AttributeError: our own mistake \(test_load.py, line.*checksum"):
        load(unchecked)


def test_lack_of_memory_is_not_taken_for_a_wrong_file(trained, monkeypatch):
    def exhausted(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(torch.nn.Module, "load_state_dict", exhausted)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        load(trained.folder)
