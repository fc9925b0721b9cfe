"""LoRA (Hu et al., 2021): adding peft's adapters to any model, and merging stored ones into their base weights.

A run with adapters stores what is frozen once, as ``params.base``, and in every other weight file only what trains.
"""

import fnmatch
from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.nn.nf4 import dequantized, quantize
from sockeye_like.nn.options import LoraOptions
from sockeye_like.storage.hub import require_extra
from sockeye_like.storage.model_dir import BASE_NAME
from sockeye_like.storage.weights import Weights, load_weights

#: The endings that peft adds to a layer's name
_DOWN, _UP, _BASE = ".lora_A.default.weight", ".lora_B.default.weight", ".base_layer"
#: We store these in the base file, so that merging needs neither peft nor the run's settings.
_SCALE, _TRANSPOSED = ".lora_scale", ".lora_transposed"


def add_adapters(
    model: nn.Module,
    options: LoraOptions,
    output_layers: Collection[nn.Module],
    also_trained: Iterable[nn.Parameter],
    is_resumed: bool = False,
) -> None:
    """Only the adapters and the parameters that are `also_trained` then train."""
    require_extra("--lora-rank")
    import peft

    layers = {name: layer for name, layer in model.named_modules() if _is_linear(layer) and layer not in output_layers}
    bypassed = [name for name in layers if _is_bypassed(model, name)]
    targets = [] if options.lora_targets else [name for name in layers if name not in bypassed]
    for pattern in options.lora_targets:
        if not (names := [name for name in layers if fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")]):
            endings = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise UserError(f"--lora-targets: no linear layer is named {pattern}. This model has {', '.join(endings)}.")
        if any(name in bypassed for name in names):
            raise UserError(f"--lora-targets: WavLM's attention would never run an adapter on {pattern}. Leave it out.")
        targets += names
    if not targets:
        raise UserError("--lora-rank: modify_model has replaced every linear layer, so none is left to adapt.")
    config = peft.LoraConfig(
        r=options.lora_rank or 0,
        lora_alpha=options.alpha,  # type: ignore[arg-type]
        lora_dropout=options.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=not all(isinstance(layers[name], nn.Linear) for name in targets),
    )
    peft.inject_adapter_in_model(config, model)
    for parameter in also_trained:
        parameter.requires_grad_()
    for parameter in model.parameters():
        if parameter.requires_grad:
            # What trains is float32, even beside frozen weights in bfloat16.
            parameter.data = parameter.data.float()
    for layer in output_layers:
        if isinstance(layer, nn.Linear) and layer.bias is not None and not layer.bias.requires_grad:
            # An output layer runs outside autocast, where a product takes only one type.
            layer.bias.data = layer.bias.data.to(layer.weight.dtype)
    if options.lora_base_dtype == "nf4":
        plain = (layer for name, layer in layers.items() if type(layer) is nn.Linear and name not in bypassed)
        if not (frozen := [layer for layer in plain if not (layer.weight.requires_grad or layer.in_features % 2)]):
            raise UserError("--lora-base-dtype nf4 takes torch's linear layers, and this model has none. Use bfloat16.")
        quantize(frozen, are_restored=is_resumed)


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def stored_settings(trained: Weights, base: Weights) -> tuple[int, float, bool]:
    """A run's rank and alpha, and whether its layers are transposed."""
    layer = next(name for name in trained if name.endswith(_DOWN)).removesuffix(_DOWN)
    rank = len(trained[layer + _DOWN])
    return rank, round(rank * float(base[layer + _SCALE]), 4), bool(base[layer + _TRANSPOSED])


def base_weights(model: nn.Module, options: LoraOptions) -> Weights:
    """The frozen parameters themselves, and how to merge each adapter."""
    weights: Weights = {
        name: parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad
    }
    for name, layer in model.named_modules():
        if name.endswith(_BASE):
            weights[name.removesuffix(_BASE) + _SCALE] = torch.tensor(options.alpha / (options.lora_rank or 1))
            weights[name.removesuffix(_BASE) + _TRANSPOSED] = torch.tensor(not isinstance(layer, nn.Linear))
    return weights


def trained_beside_adapters(model: nn.Module, folder: Path) -> list[nn.Parameter]:
    """The parameters of a model, as yet without adapters, that the run in `folder` did not freeze."""
    frozen = {name.replace(f"{_BASE}.", ".") for name in load_weights(folder / BASE_NAME)}
    return [parameter for name, parameter in model.named_parameters() if name not in frozen]


def load_whole_weights(path: Path) -> Weights:
    """The weights of a model, with any adapters merged into them."""
    weights = load_weights(path)
    if not any(map(is_adapter, weights)):
        return weights
    if not (base := path.with_name(BASE_NAME)).is_file():
        raise UserError(f"{path} holds LoRA adapters, which need the {BASE_NAME} of their run beside them.")
    weights = dequantized(load_weights(base)) | weights
    mismatch = UserError(f"{path} and {base} are from different runs. Copy both again.")
    for layer in [name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)]:
        name = f"{layer}{_BASE}.weight"
        if not weights.keys() >= {name, layer + _UP, layer + _SCALE, layer + _TRANSPOSED}:
            raise mismatch
        up, down, scale = (weights.pop(layer + ending).float() for ending in (_UP, _DOWN, _SCALE))
        change: Tensor = scale * up @ down
        change = change.T if weights.pop(layer + _TRANSPOSED) else change
        if change.shape != weights[name].shape:
            raise mismatch
        weights[name] = weights[name] + change
    return {name.replace(f"{_BASE}.", "."): tensor for name, tensor in weights.items()}


def _is_bypassed(model: nn.Module, name: str) -> bool:
    """WavLM's attention reads the weights of its projections, and does not call them."""
    owner, _, attribute = name.rpartition(".")
    return type(model.get_submodule(owner)).__name__ == "WavLMAttention" and attribute.endswith("_proj")


def _is_linear(layer: nn.Module) -> bool:
    """GPT-2's linear layers are of the class Conv1D, with transposed weights."""
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
