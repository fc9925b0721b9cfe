"""Settings for starting from trained weights, and for training only some of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Conflict, Options, group, option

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
class LoraOptions(Options):
    """LoRA."""

    lora_rank: int | None = option(None, kinds.integer(1), "Freeze the model, and train LoRA adapters of this rank.")
    lora_alpha: float | None = option(
        None, kinds.POSITIVE, "An adapter's output is scaled by this over the rank. By default twice the rank."
    )
    lora_dropout: float = option(0.0, kinds.FRACTION, "Dropout on the input of each adapter.")
    lora_targets: tuple[str, ...] = option(
        (),
        kinds.several(kinds.NAME),
        "The endings of the names of the layers to adapt, such as q_proj; * matches anything. By default every linear "
        "layer but the output layer.",
    )
    lora_base_dtype: str = option(
        "float32",
        kinds.choice("float32", "bfloat16"),
        "Number type of a pretrained model's frozen weights. bfloat16 halves their memory.",
    )

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2.0 * (self.lora_rank or 0)

    def own_errors(self) -> Iterator[str]:
        names = "lora_alpha", "lora_dropout", "lora_targets", "lora_base_dtype"
        if not self.lora_rank and (flags := self.changed(*names)):
            yield Conflict(f"--lora-rank is needed for {' and '.join(flags)}.", names, ["lora_rank"])


@dataclass(frozen=True, kw_only=True)
class StartOptions(Options):
    """Fine-tuning."""

    finetune: str | None = option(
        None,
        kinds.INPUT_FOLDER,
        "Take task, shape, tokenizer and weights from this model: ours, Sockeye's, or a Hugging Face name or folder.",
        change=Change.PER_WORKER,
    )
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
    lora: LoraOptions = group(LoraOptions)
    #: Whether a training state will bring the weights, so that those of ``--finetune`` and ``--params`` are not read
    is_resumed: bool = field(default=False, compare=False, repr=False)
    #: The resumed run's folder, where that describes the model in place of ``--finetune``
    substitute: str | None = field(default=None, compare=False, repr=False)

    @property
    def parent(self) -> str | None:
        """Where the configuration and the tokenizer of the model to fine-tune are read."""
        return self.substitute or self.finetune

    def own_errors(self) -> Iterator[str]:
        if not self.finetune and (flags := self.changed("extend_vocab", "keep_optimizer_state")):
            yield f"--finetune is needed for {' and '.join(flags)}."
        if self.lora.lora_rank and not (self.finetune or self.params):
            yield "--lora-rank adapts a trained model, so it needs --finetune or --params."
        if self.lora.lora_rank and self.keep_optimizer_state:
            yield "--lora-rank trains new weights, so there is no optimizer state for --keep-optimizer-state to keep."

    def own_notes(self) -> Iterator[str]:
        if not (self.finetune or self.params):
            yield from self.without_effect("without --params", "allow_missing_params", "ignore_extra_params")
