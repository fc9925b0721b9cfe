"""A regression task around any model that takes 3 features and gives 1."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from sockeye_like import Loss, Trainer

POINTS = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))


class Regression:
    def __init__(self, model):
        self.model = model

    def inputs(self, batch, training):
        return batch[0]

    def loss(self, outputs, batch):
        return Loss((outputs[0] - batch[1]).square().sum(), len(batch[1]))


def dataset(points):
    return TensorDataset(points, points.sum(1, keepdim=True))


def fit(build, output, validation=POINTS, **settings):
    """An epoch is 5 batches of 4 points, in order. Returns the model."""
    torch.manual_seed(0)
    task = Regression(build())
    settings = {"max_updates": 4, "checkpoint_interval": 100, "initial_learning_rate": 0.01} | settings
    Trainer(task, DataLoader(dataset(POINTS), 4), dataset(validation), output=output, **settings).fit()
    return task.model


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
