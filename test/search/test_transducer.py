import pytest
import torch

from sockeye_like.losses.transducer import transducer_loss
from sockeye_like.models.predictor import Predictions, Predictor
from sockeye_like.search import transducer
from sockeye_like.search.transducer import transducer_beam, transducer_greedy


@pytest.mark.parametrize("context", [0, 1, 2])
@torch.no_grad()
def test_an_unlimited_beam_scores_each_text_as_the_loss_does(monkeypatch, context):
    monkeypatch.setattr(transducer, "MOST_LABELS_A_FRAME", 3)
    torch.manual_seed(context)
    predictor, output, frames = Predictor(4, 6, 2, context, (0, 0)).eval(), torch.nn.Linear(6, 3), torch.randn(2, 6)
    predict = Predictions(predictor, start=3)
    paths = transducer_beam(lambda time, texts: output((frames[time] + predict(texts)).tanh()).log_softmax(1), 2, 999)
    short = [path for path in paths if len(path.labels) <= 3]
    assert len(short) == 15 and paths == sorted(paths, reverse=True)
    for path in short:
        tokens, count = torch.tensor([[3, *path.labels]]), torch.tensor([len(path.labels)])
        loss = transducer_loss(
            frames[None], torch.tensor([2]), predictor(tokens[..., None]), tokens[:, 1:], count, output
        )
        assert path.log_probability == pytest.approx(-loss.item(), abs=1e-5)


def test_both_searches_follow_a_sure_model_and_tell_its_frames():
    script = {(1, 0): 2, (1, 1): 2, (3, 2): 1}

    def joint(time, texts):
        return (9 * torch.eye(3)[[script.get((time, len(text)), 0) for text in texts]]).log_softmax(1)

    for path in (transducer_greedy(joint, 5), transducer_beam(joint, 5, 3)[0]):
        assert (path.labels, path.frames) == ((2, 2, 1), (1, 1, 3))


def test_every_search_ends_where_the_blank_is_never_likely():
    def joint(_, texts):
        return torch.tensor([[-50.0, 0.0, -9.0]] * len(texts))

    assert len(transducer_greedy(joint, 4).labels) == 4 * transducer.MOST_LABELS_A_FRAME
    assert len(transducer_beam(joint, 4, 3)[0].labels) <= 4 * transducer.MOST_LABELS_A_FRAME
