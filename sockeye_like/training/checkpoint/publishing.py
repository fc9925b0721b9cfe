"""The files that users see in the model folder. They are written from a committed state, and can be again."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import yaml

from sockeye_like.config.options import plain_values
from sockeye_like.config.resuming import ARGUMENTS_NAME, ORIGINS_NAME, STATE_FOLDER_NAME, origins_json
from sockeye_like.config.training import TrainerSettings
from sockeye_like.core.version import __version__
from sockeye_like.runtime.files import write_file, write_link
from sockeye_like.runtime.weight_files import BEST_NAME, Weights, copy_to_cpu, params_name, save_tensors
from sockeye_like.training.checkpoint.history import Criterion, History


class Publisher:
    def __init__(
        self, folder: Path, options: TrainerSettings, criterion: Criterion, cache_criterion: Criterion
    ) -> None:
        self._folder = folder
        self._options = options
        self._criterion = criterion
        self._cache_criterion = cache_criterion

    def write_description(self, model_files: Mapping[str, bytes]) -> None:
        arguments = yaml.safe_dump(plain_values(self._options), default_flow_style=None, allow_unicode=True)
        for name, content in {
            **model_files,
            "version": __version__.encode(),
            ARGUMENTS_NAME: arguments.encode(),
        }.items():
            write_file(self._folder / name, content)

    def write_origins(self) -> None:
        write_file(self._folder / STATE_FOLDER_NAME / ORIGINS_NAME, origins_json(self._options))

    def write_lines(self, name: str, lines: Sequence[str]) -> None:
        write_file(self._folder / name, "".join(f"{line}\n" for line in lines).encode())

    def write_weights(self, name: str, weights: Weights) -> None:
        if self._options.checkpoints.dtype != "float32":
            weights = copy_to_cpu(weights, getattr(torch, self._options.checkpoints.dtype))
        save_tensors(weights, self._folder / name)

    def link_best(self, history: History, is_news: bool) -> None:
        """A plain file of that name is the user's own, such as an average: only a new best replaces it."""
        link = self._folder / BEST_NAME
        if history.all_rows and (is_news or link.is_symlink() or not link.exists()):
            write_link(link, params_name(self._criterion.best(history.all_rows)))

    def prune(self, history: History) -> None:
        options = self._options
        if options.checkpoints.keep_last_params <= 0:
            return
        keep = {0} if options.checkpoints.keep_initializations else set()
        # A provisional checkpoint may yet be dropped, so it must push out no file that would be needed without it.
        for rows in filter(None, (history.rows, history.all_rows)):
            keep.add(self._criterion.best(rows))
            keep.update(self._criterion.top(rows, options.checkpoints.average_best, "best"))
            keep.update(
                self._cache_criterion.top(
                    rows, options.checkpoints.cache_last_best_params, options.checkpoints.cache_strategy
                )
            )
        for checkpoint in set(range(len(history.all_rows) - options.checkpoints.keep_last_params + 1)) - keep:
            (self._folder / params_name(checkpoint)).unlink(missing_ok=True)
