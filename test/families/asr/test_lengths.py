import pytest

from sockeye_like.families.asr import task
from test.helpers.speech import CHUNKS


@pytest.mark.parametrize("flags", ["--stack-frames 3 --subsampling 2", "--subsampling 8 --encoder rnn", CHUNKS])
def test_the_lengths_that_the_loss_works_out_on_the_host_are_the_models(run, monkeypatch, flags):
    loss, ctc_loss, models, used = task.AsrTask.loss, task.ctc_loss, [], []

    def noted_loss(self, outputs, batch):
        models.append(outputs[1].tolist())
        return loss(self, outputs, batch)

    monkeypatch.setattr(task.AsrTask, "loss", noted_loss)
    monkeypatch.setattr(task, "ctc_loss", lambda *given: used.append(given[1].tolist()) or ctc_loss(*given))
    run.train(f"{flags} --units word --speed-perturbation 0.2 --max-updates 3 --execution eager")
    assert len(used) > 3 and used == models
