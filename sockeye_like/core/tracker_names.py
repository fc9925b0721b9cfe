"""The table of the trackers that --tracker names. A new one is one file, one row here, and an extra of its name."""

from typing import NamedTuple


class TrackerSpec(NamedTuple):
    title: str
    #: A `RemoteTracker`, as ``module:Class``
    tracker: str
    #: What must be installed, by its name in `OLDEST_VERSIONS`
    library: str


_PACKAGE = "sockeye_like.training.reporting.trackers"
TRACKERS = {
    "mlflow": TrackerSpec("MLflow", f"{_PACKAGE}.mlflow:MlflowTracker", "mlflow_skinny"),
    "wandb": TrackerSpec("Weights & Biases", f"{_PACKAGE}.wandb:WandbTracker", "wandb"),
}
