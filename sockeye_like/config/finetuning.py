"""Settings for starting from trained weights, and for training only some of them."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, option

STRATEGIES = (
    "all_except_decoder",
    "all_except_outer_layers",
    "all_except_embeddings",
    "all_except_output_proj",
    "all_except_feed_forward",
    "encoder_and_source_embeddings",
    "encoder_half_and_source_embeddings",
)


@dataclass(frozen=True, kw_only=True)
class StartOptions(Options):
    """Fine-tuning."""

    finetune: str | None = option(
        None, kinds.INPUT_FOLDER, "Take task, shape, tokenizer and weights from this model, ours or Sockeye's.",
        change=Change.PER_WORKER,
    )  # fmt: skip
    extend_vocab: bool = option(False, kinds.SWITCH, "Add the new corpus's unseen tokens to those vocabularies.")
    keep_optimizer_state: bool = option(False, kinds.SWITCH, "Also take the optimizer state from that run.")
    params: str | None = option(
        None, kinds.INPUT_FILE, "Warm start from this weight file, ours or Sockeye's.", "-p", change=Change.PER_WORKER
    )
    allow_missing_params: bool = option(False, kinds.SWITCH, "Weights that it lacks are initialized at random.")
    ignore_extra_params: bool = option(False, kinds.SWITCH, "Weights that the model lacks are left out.")
    fixed_param_names: tuple[str, ...] = option(
        (), kinds.several(kinds.NAME), "Freeze these parameters, by our names or Sockeye's; * matches anything."
    )
    fixed_param_strategy: str | None = option(None, kinds.choice(*STRATEGIES), "Freeze a group of parameters.")

    def own_errors(self) -> Iterator[str]:
        if not self.finetune and (flags := self.changed("extend_vocab", "keep_optimizer_state")):
            yield f"--finetune is needed for {' and '.join(flags)}."

    def own_notes(self) -> Iterator[str]:
        if not (self.finetune or self.params):
            yield from self.without_effect("without --params", "allow_missing_params", "ignore_extra_params")
