import re

import pytest

from sockeye_like import UserError, load
from sockeye_like.train import main
from test.helpers.processes import succeed
from test.helpers.runs import LEARNING, Run, assert_close_run, assert_same_run, write_corpus

pytestmark = pytest.mark.eager


@pytest.mark.parametrize("side", ["source", "target"])
def test_the_output_follows_the_tag(tmp_path, command, text_file, side):
    run = Run(write_corpus(tmp_path, 600), tmp_path / "model")
    for name in ("train", "val"):
        lines = (tmp_path / f"{name}.src").read_text().splitlines()
        pairs = [
            (tag, line, change(line)) for line in lines for tag, change in (("<up>", str.upper), ("<low>", str.lower))
        ]
        for column, (suffix, written) in enumerate((("src", "source"), ("trg", "target")), 1):
            (tmp_path / f"{name}.{suffix}").write_text(
                "".join(f"{pair[0]} " * (written == side) + pair[column] + "\n" for pair in pairs)
            )
    run.train(
        f"{LEARNING} --language-tag {side} --max-updates 450 --decode-and-evaluate -1"
        + " --subword bpe" * (side == "target")
    )
    assert run.column("bleu-val")[-1] > 90 and "Language tags: " in run.log
    result = command(
        f"translate -m {run.folder} -i {text_file(chr(10).join(['<up> a b c', '<low> a b c', '', 'a b']))}"
    )
    assert result.out == "A B C\na b c\n\n\n" and re.search("line 4.*<up>", result.err)
    model, pair = load(run.folder), (["<up> a b c"], ["A B C"]) if side == "source" else (["a b c"], ["<up> A B C"])
    assert model.score(*pair) == [pytest.approx(model.nbest(["<up> a b c"], 1)[0][0].score, abs=1e-5)]


@pytest.mark.long
@pytest.mark.parametrize(
    "flags", ["--subword bpe --encoder rnn --decoder rnn", "--subword unigram --decoder ssru_transformer"]
)
def test_weighted_corpora_with_sampled_subwords_resume_and_share_out_exactly(run, text_file, flags):
    more = text_file("abc abd abcd\nbcd cd abab\n" * 5)
    flags += f" -s {run.corpus}/train.src {more} -t {run.corpus}/train.trg {more} --corpus-weights 1 1 --optimizer sgd"
    sampled, (unbroken, two, plain) = f"{flags} --subword-sampling 0.3", map(run.beside, ("unbroken", "two", "plain"))
    unbroken.train(f"{sampled} --max-updates 7 --update-interval 2")
    for updates in (3, 7):
        run.train(f"{sampled} --max-updates {updates} --update-interval 2 --corpus-in-memory --loader-workers 2")
    assert_same_run(run, unbroken)
    succeed(2, main, two.words(f"{sampled} --max-updates 7"))
    assert_close_run(two, run)
    plain.train(f"{flags} --source-vocab {run.folder}/vocab.src.0.json --max-updates 5 --update-interval 2")
    assert plain.column("perplexity-train")[0] != run.column("perplexity-train")[0] and "62 pairs kept" in run.log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--corpus-weights 1 2", "--corpus-weights.* 1 "),
        ("--subword-sampling 0.1", "--subword-sampling.*--subword"),
        ("-t a b", "--source.*--target"),
    ],
)
def test_flags_that_do_not_fit(run, flags, message):
    with pytest.raises(UserError, match=message):
        run.train(flags)


def test_watching(run, command):
    result = command(f"train {' '.join(run.words('--max-updates 4 --log-interval 2 --tensorboard-embeddings'))}")
    assert re.findall(r"Update (\d)", run.log) == ["2", "4"] and result.lines == []
    assert re.search(r"Resource use: cpu-percent \d+, memory-mb [1-9]\d+", run.log)
    (vectors,), (labels,) = ((run.folder / "tensorboard").rglob(name) for name in ("tensors.tsv", "metadata.tsv"))
    assert labels.read_text().split()[:2] == ["<pad>", "<unk>"]
    assert list(map(float, vectors.read_text().split())) == pytest.approx(
        run.weights()["output.weight"].flatten().tolist()
    )
