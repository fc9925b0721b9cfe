"""LoRA adapters in peft's format: writing a run's, and merging anyone's into their base model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.nn.lora import is_adapter, stored_settings
from sockeye_like.storage.model_dir import BASE_NAME, ModelDir
from sockeye_like.storage.run_settings import arguments_as_text
from sockeye_like.storage.weights import load_weights

_PREFIX = "base_model.model."


def base_of_run(source: ModelDir) -> ModelDir:
    """The published model whose weights a run's adapters go on. A run that has trained them on others is refused."""
    base = ModelDir(source.origin["name"], {}, revision=source.origin["revision"])
    arguments = arguments_as_text(source.folder)
    is_on_published = arguments.get("finetune") == base.name and arguments.get("params") in (None, "null")
    if not is_on_published or (Path(base.name).exists() and base.adapted):
        raise UserError(f"{source.name} began from weights that were already tuned. Use --format transformers.")
    if not (base.revision or Path(base.name).exists()):
        raise UserError(
            f"{source.name} comes from the folder {base.name}, which is not there, and an adapter must name its base. "
            "Export from the folder in which you ran train, or use --format transformers."
        )
    if record := source.modification:
        raise UserError(
            f"{source.name} was trained with modify_model={record.function}, which may have changed the weights under "
            "its adapters. Use --format transformers."
        )
    return base


def write_adapter(
    source: ModelDir,
    checkpoint: int | None,
    base: ModelDir,
    has_encoder: bool,
    grown: Mapping[str, Tensor],
    renamed: Mapping[str, str],
    folder: Path,
) -> None:
    """`grown` are the matrices that have gained tokens. `renamed` leads from our names' prefixes to the base's."""
    import peft
    from safetensors.torch import save_file

    trained = load_weights(source.params_path(checkpoint))
    if not any(map(is_adapter, trained)):
        raise UserError(f"{source.name} has no adapters, which come from --lora-rank. Use --format transformers.")
    weights = {
        _PREFIX + _renamed(name, renamed).replace(".default.", "."): tensor.clone()
        for name, tensor in (trained | dict(grown)).items()
    }
    rank, alpha, is_transposed = stored_settings(trained, load_weights(source.folder / BASE_NAME))
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if has_encoder else "CAUSAL_LM",
        base_model_name_or_path=base.name if base.revision else str(Path(base.name).resolve()),
        revision=base.revision,
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        target_modules=_adapted_layers(weights),
        fan_in_fan_out=is_transposed,
        inference_mode=True,
    )
    config.save_pretrained(str(folder))
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})


def merged(network: Any, folder: Path, renamed: Mapping[str, str]) -> Any:
    """`renamed` leads from the prefixes of a checkpoint's text part to the network's. Other parts are then left out."""
    import peft

    config = peft.PeftConfig.from_pretrained(str(folder))
    if not isinstance(config, peft.LoraConfig):
        raise UserError(f"{folder} holds a {type(config).__name__}, and only LoRA adapters can be merged.")
    weights = {
        name.removeprefix(_PREFIX): tensor for name, tensor in peft.load_peft_weights(str(folder), "cpu").items()
    }
    kept = (name for name in weights if not renamed or name.startswith((*renamed, "lm_head.")))
    weights = {_PREFIX + _renamed(name, renamed): weights[name] for name in kept}
    config.task_type = None
    if renamed:
        config.target_modules, config.exclude_modules = _adapted_layers(weights), None
    adapted = peft.get_peft_model(network, config)
    report: Any = peft.set_peft_model_state_dict(adapted, weights)
    if strays := [*report.unexpected_keys, *filter(is_adapter, report.missing_keys)]:
        raise UserError(
            f"The adapter in {folder} does not fit its base model, as at {strays[0].removeprefix(_PREFIX)}."
        )
    return adapted.merge_and_unload().requires_grad_().eval()


def _renamed(name: str, prefixes: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)


def _adapted_layers(weights: Mapping[str, Tensor]) -> list[str]:
    return [name.removeprefix(_PREFIX).partition(".lora_A")[0] for name in weights if ".lora_A" in name]
