import pytest
import torch

from sockeye_like import Metric, RunFailed, UserError
from sockeye_like.tasks.text.job import SampleTranslator
from test.helpers.runs import SCRIPTED, assert_same_run, scripted

pytestmark = pytest.mark.eager


def fail(*_):
    raise ZeroDivisionError("oops")


@pytest.mark.parametrize("function", [fail, lambda *_: float("nan"), lambda *_: "high"])
def test_a_failed_metric_is_missing_and_the_others_stand(run, function):
    logged = []
    hooks = {"metrics": [Metric("bad", function)], "custom_metrics_logger": lambda metrics, _: logged.append(metrics)}
    run.train("--max-updates 1 --decode-and-evaluate 2", **hooks)
    assert run.column("bad-val") == [None] and "The metric bad failed" in run.log
    assert "bad-val" not in logged[0] and "bleu-val" in logged[0]


def test_a_failed_decoder(run, monkeypatch):
    flags = "--decode-and-evaluate 2 --optimized-metric ter"
    run.train(f"{flags} --max-updates 5")
    monkeypatch.setattr(SampleTranslator, "decode", fail)
    assert run.train(f"{flags} --max-updates 15 --max-num-checkpoint-not-improved 1").best_checkpoint == 1
    with pytest.raises(RunFailed, match="The checkpoint decoder failed with ZeroDivisionError"):
        run.train(f"{flags} --max-updates 99 --stop-training-on-decoder-failure")
    assert run.column("ter-val")[1:] == [None] * 3


def test_a_metric_gets_the_sources_wherever_it_names_them(run):
    def matching(hypotheses, references, sources):
        rotated = [" ".join(words[1:] + words[:1]).upper() for words in map(str.split, sources)]
        assert rotated == references and len(hypotheses) == 3
        return 1

    functions = [
        matching,
        lambda sources, outputs, wanted: matching(outputs, wanted, sources),
        lambda outputs, wanted, *, scale=1, sources: matching(outputs, wanted, sources),
    ]
    metrics = [Metric(f"m{number}", function) for number, function in enumerate(functions)]
    run.train("--max-updates 1 --decode-and-evaluate 3 --stop-training-on-decoder-failure", metrics=metrics)
    assert [run.column(f"{metric.name}-val") for metric in metrics] == [[1]] * 3


def test_checkpoints_report_what_is_read_or_asked_for_and_the_file_has_sockeyes_keys(run):
    events, flags = [], "--max-updates 1 --decode-and-evaluate 2 --optimized-metric rouge2"
    run.train(flags, metrics=["isometric-lc"], callbacks=[events.append])
    reported = {key.removesuffix("-val") for key in events[0].metrics if key.endswith("-val")}
    assert reported == {"perplexity", "accuracy", "bleu", "chrf", "ter", "rouge2", "isometric-lc"}
    assert run.rows()[0].keys() >= {"rouge1-val", "rougel-val", "length-ratio-mse-val"}
    sources, outputs = (
        (run.folder / name).read_text().splitlines() for name in ("decode.source.0", "decode.output.0.00001")
    )
    lengths = [[len(line.replace(" ", "")) for line in pair] for pair in zip(sources, outputs, strict=True)]
    assert run.column("isometric-lc-val") == [pytest.approx(sum(50 * abs(a - b) / a for a, b in lengths))]


@pytest.mark.parametrize("metrics", [["blue"], [len], "bleu", [Metric("a", 3)]])
def test_what_is_no_metric_is_refused(run, metrics):
    with pytest.raises(UserError, match="metrics"):
        run.train("--decode-and-evaluate 1", metrics=metrics)


@pytest.mark.parametrize("interval", [2, 3], ids=["scheduled", "provisional"])
def test_a_run_that_never_had_its_metric_fails_until_the_metric_is_mended(run, interval):
    flags, plain = f"{SCRIPTED} --max-updates 4 --checkpoint-interval {interval}", run.beside("plain")
    for _ in range(2):
        with pytest.raises(RunFailed, match="scripted failed with TypeError.* no checkpoint has scripted"):
            run.train(flags, metrics=scripted(None))
    state = run.train(flags, metrics=scripted(7))
    assert (state.checkpoint, state.best_checkpoint, state.best_metric, state.trained) == (2, 2, 7, False)
    plain.train(flags, metrics=scripted(None, 7))
    for each in (run, plain):
        each.train(f"{flags} --max-updates 6", metrics=scripted(8))
    assert_same_run(run, plain)


@pytest.mark.parametrize("is_recorded", [True, False], ids=["recorded", "from the choice of the best"])
def test_another_direction_of_the_optimized_metric_refuses_a_resume(run, is_recorded):
    run.train(f"{SCRIPTED} --max-updates 2", metrics=scripted(1, 2, higher_is_better=False))
    if not is_recorded:
        state = torch.load(path := run.states()[-1], weights_only=True)
        del state["higher_is_better"]
        torch.save(state, path)
    with pytest.raises(UserError, match="higher_is_better of the metric scripted: False -> True"):
        run.train(f"{SCRIPTED} --max-updates 3", metrics=scripted(3))
    assert run.train(f"{SCRIPTED} --max-updates 3", metrics=scripted(3, higher_is_better=False)).best_checkpoint == 1
