"""Settings for starting from trained weights, and for training only some of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sockeye_like.config import kinds
from sockeye_like.config.model_file import reading_config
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
#: Parts of the names of those settings of a model that fine-tuning may change
_ADJUSTABLE = ("dropout", "lhuc", "clamp_to_dtype", "chunk_", "crf_", "ctc_weight", "max_seq_len")
#: What makes vocabularies and factors, all of which the starting model brings
_SUPERSEDED = (
    *("source_vocab", "target_vocab", "source_factor_vocabs", "target_factor_vocabs", "shared_vocab"),
    *("subword", "subword_vocab_size", "subword_model", "units", "num_embed"),
    *(
        f"{side}_factors_{name}"
        for side in ("source", "target")
        for name in ("combine", "num_embed", "share_embedding")
    ),
)


@dataclass(frozen=True, kw_only=True)
class StartOptions(Options):
    """Fine-tuning."""

    finetune: str | None = option(
        None, kinds.FOLDER, "Take task, shape, vocabularies, subwords and weights from this model, ours or Sockeye's.",
        change=Change.PER_WORKER,
    )  # fmt: skip
    extend_vocab: bool = option(False, kinds.SWITCH, "Add the new corpus's unseen tokens to those vocabularies.")
    keep_optimizer_state: bool = option(False, kinds.SWITCH, "Also take the optimiser's moments from that run.")
    params: str | None = option(
        None, kinds.INPUT_FILE, "Start from this weight file, ours or Sockeye's.", "-p", change=Change.PER_WORKER
    )
    allow_missing_params: bool = option(False, kinds.SWITCH, "Weights that it lacks start afresh.")
    ignore_extra_params: bool = option(False, kinds.SWITCH, "Weights that the model lacks are left out.")
    fixed_param_names: tuple[str, ...] = option(
        (), kinds.several(kinds.NAME), "Freeze these parameters, by our names or Sockeye's; * matches anything."
    )
    fixed_param_strategy: str | None = option(None, kinds.choice(*STRATEGIES), "Freeze a group of parameters.")

    def own_faults(self) -> Iterator[str]:
        if not self.finetune and (flags := self.changed("extend_vocab", "keep_optimizer_state")):
            yield f"--finetune is needed for {' and '.join(flags)}."

    def own_notes(self) -> Iterator[str]:
        if self.finetune:
            yield from self.without_effect("beside what --finetune brings", *_SUPERSEDED)
        elif not self.params:
            yield from self.without_effect("without --params", "allow_missing_params", "ignore_extra_params")


def settings_of_model(folder: str) -> tuple[dict[str, Any], list[str]]:
    """Its values for the flags of train, and the names of those that must stay."""
    with reading_config(Path(folder)) as (content, _):
        values = {"task": content["task"], **content["model"], "num_embed": None}
        if content["task"] != "speech":
            values |= {"max_seq_len": [length or content["max_seq_len"][1] for length in content["max_seq_len"]]}
            values |= {"language_tag": content.get("language_tag")}
        elif content["sample_rate"]:
            values |= {name: content[name] for name in ("sample_rate", "num_mel_bins")}
    free = (*_ADJUSTABLE, "num_embed", "language_tag")
    return values, [name for name in values if not any(part in name for part in free)]
