"""How far a run has come."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sockeye_like.training.tally import Tally


@dataclass
class Progress:
    #: Skipped ones included
    updates: int = 0
    #: The number of the next batch, which seeds its dropout
    batches: int = 0
    samples: int = 0
    #: Over all launches, as of the last checkpoint or save
    seconds: float = 0.0
    skipped_in_a_row: int = 0
    since_checkpoint: Tally = field(default_factory=Tally)

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, since_checkpoint=Tally(**state["since_checkpoint"]))
