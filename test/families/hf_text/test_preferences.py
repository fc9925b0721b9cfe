"""CPO, against its definition on transformers' logits."""

import json
import shlex

import pytest
import torch

from sockeye_like import load
from sockeye_like.core.errors import UserError
from sockeye_like.train import train
from test.helpers import runs
from test.helpers.hf_text import ENGLISH_TO_GERMAN, FAMILIES, FLAGS, Oracle, pairs
from test.helpers.processes import succeed

#: Every third has nothing to prefer.
ROWS = [
    {"en": source, "rejected": other if number % 3 else target, "de": target}
    for number, ((source, target), (_, other)) in enumerate(zip(pairs(8), pairs(8, 5), strict=True))
]
ONE_STEP = "--optimizer sgd --gradient-clipping-type none --learning-rate-scheduler-type none --max-updates 1"


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "corpus.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    return f"--corpus {path} --validation-corpus {path} {ENGLISH_TO_GERMAN} --preference-loss cpo"


def tune(folder, flags):
    train(shlex.split(f"{flags} -o {folder}"))
    return runs.Run(folder, folder)


def log_probability(oracle, source, target):
    ids, labels = oracle.example(source, target)
    count = sum(label >= 0 for label in labels)
    return -count * oracle.network(torch.tensor([ids]), labels=torch.tensor([labels])).loss, count


@pytest.mark.parametrize("name", ["gemma2", "t5"])
def test_an_update_follows_the_gradient_of_the_definition(name, published, data, tmp_path):
    flags = f"{FLAGS} {data} --finetune {published(name)} {ONE_STEP} --preference-beta 0.5 --extend-vocab false"
    run = tune(tmp_path / "model", flags + " --transformer-dropout-prepost 0" * (name == "t5"))
    oracle = Oracle(published(name), FAMILIES[name])
    (chosen, counts), (rejected, _) = (
        zip(*(log_probability(oracle, row["en"], row[key]) for row in ROWS), strict=True) for key in ("de", "rejected")
    )
    margins = torch.stack(chosen) - torch.stack(rejected)
    preference = -torch.nn.functional.logsigmoid(0.5 * margins).mean()
    (preference - sum(chosen) / sum(counts)).backward()
    assert run.column("preference-val")[0] == pytest.approx(preference.item(), rel=1e-4)
    assert run.column("preferred-val")[0] == pytest.approx((margins.sign().mean().item() + 1) / 2)
    weights = run.weights()
    for key, parameter in oracle.network.named_parameters():
        torch.testing.assert_close((parameter.detach() - weights[key]) / 0.01, parameter.grad, rtol=0.01, atol=2e-3)


@pytest.mark.long
def test_a_model_of_ours_learns_to_prefer_whatever_its_workers_and_resumes(data, command, tmp_path):
    flags = f"{runs.TINY} {runs.NO_DROPOUT} --subword bpe --checkpoint-interval 6".replace(
        "--batch-size", "--global-batch-size"
    )
    whole = tune(tmp_path / "whole", f"{flags} {data} --max-updates 12")
    assert command(f"prepare_data {data} --subword bpe --shared-vocab -o {tmp_path}/data").status == 0
    prepared = f"--prepared-data {tmp_path}/data {data.split(maxsplit=2)[2]}"
    for updates in (6, 12):
        resumed = tune(tmp_path / "resumed", f"{flags} {prepared} --max-updates {updates}")
    runs.assert_same_run(whole, resumed)
    succeed(2, tune, tmp_path / "shared", f"{flags} {data} --max-updates 12")
    assert runs.Run(None, tmp_path / "shared").column("preference-val") == pytest.approx(
        whole.column("preference-val"), rel=1e-3
    )
    assert whole.column("preference-val")[1] < whole.column("preference-val")[0]
    assert len(load(whole.folder).translate(["a dog."])) == 1


def test_what_it_cannot_use_is_refused(data, sentences, tmp_path):
    plain = f"-s {sentences}/train.src -t {sentences}/train.trg --validation-size 2 --preference-loss cpo"
    for flags, message in ((plain, "needs a column rejected"), (f"{data} --r-drop 1", "--r-drop.*--preference-loss")):
        with pytest.raises(UserError, match=message):
            tune(tmp_path / "model", f"{runs.TINY} {flags} --max-updates 1")
