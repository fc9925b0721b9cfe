"""Language models as CTC's prefix search sees them: a score for each next label."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray


class Step(NamedTuple):
    state: Any
    score: float
    #: The word of a lexicon that has ended before this step's label
    word: str | None = None


class LabelModel(Protocol):
    @property
    def start(self) -> Any: ...

    def after(self, state: Any, label: int) -> Sequence[Step]:
        """Each way to go on with `label`, where 0 is the end. Several ways differ in their `word`."""


class NgramOfLabels:
    """The n-gram model of labels that a CTC-CRF model was trained with."""

    start = 0

    def __init__(self, following: NDArray[Any], probabilities: NDArray[Any], weight: float) -> None:
        self._following, self._probabilities, self._weight = following, probabilities, weight

    def after(self, state: int, label: int) -> Sequence[Step]:
        probability = self._probabilities[state, label]
        return [Step(self._following[state, label], self._weight * math.log(probability))] if probability else []


class Product:
    """Adds the scores of its models. With no model, it allows everything at no cost."""

    def __init__(self, *models: LabelModel) -> None:
        self._models, self.start = models, tuple(model.start for model in models)

    def after(self, state: tuple[Any, ...], label: int) -> Sequence[Step]:
        steps = [Step((), 0.0)]
        for model, own in zip(self._models, state, strict=True):
            steps = [
                Step((*earlier.state, step.state), earlier.score + step.score, earlier.word or step.word)
                for step in model.after(own, label)
                for earlier in steps
            ]
        return steps
