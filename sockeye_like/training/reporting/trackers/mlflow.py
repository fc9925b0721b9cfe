"""MLflow. Its own environment variables choose the store and the experiment."""

import os
import re
from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag

from sockeye_like.config.options import as_typed
from sockeye_like.training.reporting.trackers.tracker import RemoteRun, Status

_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_LONGEST_VALUE = 6000
_NOT_IN_A_NAME = re.compile(r"[^\w./-]")


class MlflowTracker:
    def __init__(self, run: RemoteRun) -> None:
        # By default a request is tried again for minutes before anyone hears of it.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        self._client = MlflowClient()
        self._run = self._existing(run.id or os.environ.get("MLFLOW_RUN_ID")) or self._client.create_run(
            self._experiment(), run_name=run.name, tags={"mlflow.source.name": "sockeye_like"}
        )
        self.id: str = self._run.info.run_id
        self.place = f"the run {self.id} at {self._client.tracking_uri}"

    def start(self, settings: Mapping[str, Any], update: int) -> None:
        """A parameter cannot change, so a setting that a resume has changed becomes a tag."""
        known = self._run.data.params
        values = {key: as_typed(value)[:_LONGEST_VALUE] for key, value in settings.items()}
        changed = [key for key in known.keys() & values if known[key] != values[key] or key in self._run.data.tags]
        self._client.log_batch(
            self.id,
            params=[Param(key, value) for key, value in values.items() if key not in known],
            tags=[RunTag(key, values[key]) for key in changed],
        )
        self._client.update_run(self.id, "RUNNING")

    def log(self, scalars: Mapping[str, float], update: int, time: float) -> None:
        names = (_NOT_IN_A_NAME.sub("_", name) for name in scalars)
        points = zip(names, scalars.values(), strict=True)
        self._client.log_batch(self.id, [Metric(name, value, int(1000 * time), update) for name, value in points])

    def end(self, status: Status) -> None:
        self._client.set_terminated(self.id, _STATUSES[status])

    def _existing(self, run_id: str | None) -> Any:
        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        known = self._client.get_experiment_by_name(name)
        return str(known.experiment_id if known else self._client.create_experiment(name))
