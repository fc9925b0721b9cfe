import shutil

import pytest
import torch

from sockeye_like import UserError, load
from test.helpers.runs import contents
from test.helpers.sockeye_models import BEAM, BEAM_SCORES, GREEDY, MODEL, SCORES, SOURCES, TARGETS


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "copy")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_it_gives_what_sockeye_gave():
    model = load(MODEL)
    assert model.score(SOURCES, TARGETS) == pytest.approx(list(map(float, SCORES)), abs=1e-4)
    assert model.translate(SOURCES, greedy=True) == GREEDY
    found = [best for (best,) in model.nbest(SOURCES, 1)]
    assert [best.text for best in found] == BEAM
    assert [best.score for best in found] == pytest.approx(list(map(float, BEAM_SCORES)), abs=1e-4)


def test_every_command_takes_the_folder_and_leaves_it_alone(command, copy, text_file, tmp_path):
    (copy / "optimizer_best.pkl").write_text("never opened")
    before, source, target = contents(copy), text_file(SOURCES[0], "s"), text_file(TARGETS[0], "t")
    assert command(f"translate -m {copy} -i {source}").lines == BEAM[:1]
    assert command(f"translate -m {copy} -i {source} --engine ctranslate2").lines == BEAM[:1]
    assert float(*command(f"score -m {copy} -s {source} -t {target}").lines) == pytest.approx(
        float(SCORES[0]), abs=1e-4
    )
    assert command(f"export -m {copy} -o {tmp_path}/exported").status == 0
    assert command(f"average {copy} -n 2 -o {tmp_path}/mean").status == 0
    assert command(f"train -s {source} -t {target} -vs {source} -vt {target} -o {copy}").status == 2
    assert contents(copy) == before
    (tmp_path / "mean").replace(copy / "params.best")
    assert load(copy).score(SOURCES, TARGETS) != pytest.approx(load(copy, checkpoint=2).score(SOURCES, TARGETS))


def test_an_older_folder_in_half_precision_with_traced_copies(copy):
    lines = (copy / "config").read_text().splitlines(keepends=True)
    newer = ("eop_id", "block_prepended_cross_attention", "neural_vocab_selection")
    (copy / "config").write_text("".join(line for line in lines if not line.strip().startswith(newer)))
    (copy / "version").write_text("3.0.15")
    weights = {name: tensor.half() for name, tensor in torch.load(copy / "params.best", weights_only=True).items()}
    torch.save(weights | {"traced_encoder.weight": torch.ones(1)}, copy / "params.best")
    assert load(copy).score(SOURCES, TARGETS) == pytest.approx(list(map(float, SCORES)), abs=0.02)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("config", "neural_vocab_selection: null", "neural_vocab_selection: eos", "Missing key.*selection"),
        ("config", "use_glu: true", "use_glu: false", "Unexpected key.*feed_forward.gate"),
        ("config", "eop_id: -1", "eop_id: !!python/object/apply:os.getpid []", "copy/config"),
        ("version", "3.1.34", "2.3.24", "2.3.24.*3.0.*3.1"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(copy, name, old, new, message):
    edit(copy / name, old, new)
    with pytest.raises(UserError, match=message):
        load(copy)


def test_tied_matrices_must_agree(copy):
    weights = torch.load(copy / "params.best", weights_only=True)
    torch.save(weights | {"output_layer.weight": weights["output_layer.weight"] + 1}, copy / "params.best")
    with pytest.raises(UserError, match="_embedding.weight.*params.best"):
        load(copy)
