import pytest
import torch

from sockeye_like import UserError, load
from test.helpers.asr import tiny
from test.helpers.runs import contents
from test.helpers.speech import CHUNKS
from test.helpers.tracing import DEFAULT_TRACER, trace, under_tracers

ENCODERS = ["conformer", "transformer", "rnn"]


def chunked(name, size, left=0, right=0, **settings):
    sizes = {"chunk_frames": size, "chunk_left_context": left, "chunk_right_context": right}
    return tiny(name, objective="ctc", **{"feature_normalization": "global"} | sizes | settings)


def unchunked(name):
    return tiny(name, objective="ctc", feature_normalization="global").eval()


@pytest.mark.parametrize("name", ENCODERS)
def test_each_chunk_is_the_whole_utterance_models_output_for_its_window_alone(name):
    model, whole, features = chunked(name, 48, 24, 48).eval(), unchunked(name), torch.randn(2, 200, 7)
    whole.load_state_dict(model.state_dict())
    states, (count, _) = model.encode(*model.arranged(features, torch.tensor([130, 200])))
    padded, parts = torch.cat((torch.zeros(24, 7), features[0, :130], torch.zeros(96, 7))), []
    for start in (0, 48, 96):
        (window,), _ = whole.encode(*whole.arranged(padded[None, start : start + 120], torch.tensor([120])))
        parts.append(window[len(window) // 5 : len(window) * 3 // 5])
    assert count == -(-130 * len(window) // 120)
    torch.testing.assert_close(states[0, :count], torch.cat(parts)[:count], atol=1e-4, rtol=0)


@pytest.mark.parametrize("normalization", ["level", "utterance"])
def test_a_window_is_normalized_as_a_recording_of_its_audio_alone(normalization):
    model = chunked("transformer", 48, 24, 24, feature_normalization=normalization, stack_frames=1)
    features = torch.randn(2, 200, 7) + torch.linspace(0, 9, 200)[:, None]
    windows, _ = model.arranged(features, torch.tensor([130, 200]))
    for window, start in zip(windows[0], range(-24, 200, 48), strict=True):
        heard = features[:1, max(start, 0) : min(start + 96, 130)]
        alone = model.front_end.normalized(heard, torch.ones(heard.shape[:2], dtype=bool))[0]
        before = max(-start, 0)
        torch.testing.assert_close(window, torch.nn.functional.pad(alone, (0, 0, before, 96 - before - len(alone))))


@pytest.mark.parametrize("name", ENCODERS)
def test_the_teacher_term_is_zero_for_a_copy_and_else_a_sum_over_real_frames(name):
    model, whole, features = chunked(name, 96).eval(), unchunked(name), torch.randn(2, 96, 7)
    whole.load_state_dict(model.state_dict())
    lengths = torch.tensor([96, 96])
    top = whole.encode(*whole.arranged(features, lengths))[0]
    windows, counts = model.arranged(features, lengths)
    assert model(windows, counts, top)[-1] < 1e-6
    assert model(windows, torch.tensor([3, 5]), top + 2)[-1].item() == pytest.approx(4 * 8 * 8, rel=1e-4)


@under_tracers(ENCODERS, ["conformer"])
def test_a_trace_equals_the_eager_model_under_jitter(tracer, case):
    # An export takes seconds for each layer.
    model = chunked(case, 48, 24, 24, num_layers=2 if tracer == DEFAULT_TRACER else 1)

    def given(lengths, jitter):
        features = torch.randn(len(lengths), max(lengths), 7)
        windows, counts = model.arranged(features, torch.tensor(lengths), jitter=jitter)
        return windows, counts, torch.randn(len(lengths), max(counts), 8)

    traced, inputs, results = trace(model, given([40], 0)), given([150, 7, 99], -24), []
    for module in (traced, model):
        torch.manual_seed(1)
        results.append(module(*inputs))
    torch.testing.assert_close(*results)


def test_a_teacher_pulls_the_model_but_stays_as_it_is_and_is_not_needed_later(run):
    teacher, alone, flags = run.beside("teacher"), run.beside("alone"), f"{CHUNKS} --max-updates 3 --time-masks 2"
    teacher.train("--max-updates 3 --feature-normalization utterance")
    before = contents(teacher.folder)
    alone.train(flags)
    run.train(f"{flags} --teacher-model {teacher.folder}")
    assert contents(teacher.folder) == before and run.weights().keys() == alone.weights().keys()
    assert not torch.equal(*(trained.weights()["subsampling.projection.weight"] for trained in (run, alone)))
    for other, message in (
        (f"--teacher-model {teacher.folder} --num-layers 2", "--teacher-model.*depth.* 1 .* 2 "),
        (f"--teacher-model {alone.folder}", "--teacher-model.* chunks"),
    ):
        with pytest.raises(UserError, match=message):
            run.beside("refused").train(f"{flags} {other}")
    teacher.train("--max-updates 3 --seed 2 --overwrite-output")
    with pytest.raises(UserError, match="--teacher-model: .* -> "):
        run.train(f"{flags} --teacher-model {teacher.folder}")
    teacher.folder.rename(teacher.folder.with_name("gone"))
    assert len(load(run.folder).transcribe(run.corpus / "val.tsv")) == 8
