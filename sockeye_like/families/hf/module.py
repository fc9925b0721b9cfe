"""What our modules around transformers' networks share. They have the same layers under the same names."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sockeye_like.device import cuda
from sockeye_like.nn.attention import causal_bias, training_attention_on_cpu
from sockeye_like.nn.dropout import dropout as masked

#: Patterns to the names in native models, which the freezing strategies are written in
_NATIVE_NAMES = (
    (r"^[\w-]+\.feature_(extractor|projection)\.", "subsampling."),
    (r"^(\w+\.)?(?=(en|de)coder\.|shared\.)", ""),
    (r"^(model|transformer|gpt_neox)\.", "decoder."),
    (r"^(shared|encoder\.embed_tokens)\.", "source_embedding."),
    (r"^decoder\.(embed_tokens|wte|embed_in)\.", "target_embedding."),
    (r"^(lm_head|embed_out|proj_out)\.", "output."),
    (r"\.(block|h)\.(?=\d)", ".layers."),
    (r"\.(fc[12]|(mlp|DenseReluDense|feed_forward)\.\w+)\.", ".feed_forward.expand."),
)
#: Under it, our attention is registered with transformers.
_NAME = "sockeye_like"
#: From so many keys, the fused kernel is faster in float32, and keeps far less for the backward pass.
_LONG = 96


class HfModule(nn.Module):
    """The layers of a transformers network up to the hidden states. The loss and the search apply the output layer."""

    def __init__(self, network: Any, output: nn.Module) -> None:
        """Takes over the layers of `network`, which cannot be used afterwards."""
        super().__init__()
        self._output = next(name for name, module in network.named_modules() if module is output)
        self._is_mixed = False
        #: Whether it leaves out layers at random in training
        self.drops_layers = any(getattr(network.config, f"{side}_layerdrop", 0) for side in ("encoder", "decoder"))
        for name, child in network.named_children():
            self.add_module(name, child)

    @property
    def output(self) -> Any:
        return self.get_submodule(self._output)

    def computing_in(self, dtype: torch.dtype) -> Self:
        """With bfloat16, sets the model up to train float32 adapters on matrices of that type."""
        self._is_mixed = dtype != torch.float32
        for tensor in (*self.parameters(), *self.buffers()):
            if self._is_mixed and tensor.ndim == 1 and tensor.is_floating_point():
                # A CPU's norm takes both types only with its weights and its statistics in float32.
                tensor.data = tensor.data.float()
        return self

    def _computing(self, like: Tensor) -> Any:
        if self._is_mixed:
            return torch.autocast(like.device.type, torch.bfloat16, cache_enabled=False)
        return contextlib.nullcontext()

    def _for_output(self, hidden: Tensor) -> Tensor:
        """The last norm of mixed weights gives float32, and the output layer is applied outside autocast."""
        # That layer is float32 if it trains, as it does with new tokens.
        return hidden.to(next(self.output.parameters()).dtype) if self._is_mixed else hidden


class AfterEncoder:
    """A `Decoding`, for a model whose ``decode`` gives hidden states and transformers' cache."""

    def __init__(self, model: Any, memory: Tensor, mask: Tensor | None) -> None:
        self._model, self._memory, self._mask = model, memory, mask
        self._cache: Any = None
        self._sentences = list(range(len(memory)))

    def step(self, tokens: Tensor) -> Tensor:
        mask = {} if self._mask is None else {"encoder_attention_mask": self._mask}
        hidden, self._cache = self._model.decode(
            tokens[:, None], encoder_hidden_states=self._memory, cache=self._cache, use_cache=True, **mask
        )
        return torch.as_tensor(hidden[:, 0])

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        parents, sentences = cuda.indices(rows, self._memory.device), [self._sentences[row] for row in rows]
        if list(rows) != list(range(len(self._sentences))):
            self._cache.self_attention_cache.reorder_cache(parents)
        # The hypotheses of a sentence have the same memory, so it moves only when their numbers change.
        if sentences != self._sentences:
            self._cache.cross_attention_cache.reorder_cache(parents)
            # The cache has the memory's projections, and only its shape is still read.
            self._memory, self._sentences = self._memory[:1].expand(len(rows), -1, -1), sentences
            self._mask = None if self._mask is None else self._mask[parents]


def native_name(name: str) -> str:
    """What a parameter would be called in a native model, as far as the freezing strategies look."""
    for pattern, native in _NATIVE_NAMES:
        name = re.sub(pattern, native, name)
    return name


def use_fast_attention(network: Any, always_masks: bool = False) -> None:
    """Makes the network use our attention in training on a CPU. Elsewhere it uses the fused kernel.

    transformers leaves out a mask that would hide nothing, except in a CUDA graph. Compiled layers need `always_masks`.
    """
    name = f"{_NAME}_masked" if always_masks else _NAME
    transformers.AttentionInterface.register(name, _attention)
    transformers.AttentionMaskInterface.register(name, _mask_whenever_training if always_masks else sdpa_mask)
    # T5's encoder and decoder have separate configurations.
    for part in network.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation(name)


def _mask_whenever_training(**arguments: Any) -> Tensor | None:
    if not torch.is_grad_enabled():
        return sdpa_mask(**arguments)
    arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return torch.as_tensor(sdpa_mask(**arguments)).contiguous()


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **more: Any
) -> tuple[Tensor, None]:
    """`mask` is true where a query may look. It is None where nothing but the future is hidden."""
    is_long = key.size(2) >= _LONG
    if (is_long and query.dtype == torch.float32 and not more.get("dropout")) or not (module.training and query.is_cpu):
        return sdpa_attention_forward(module, query, key, value, mask, **more)
    if (group := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    bias = None
    if mask is not None:
        bias = query.new_zeros(mask.shape).masked_fill_(~mask, float("-inf"))
    elif module.is_causal if more.get("is_causal") is None else more["is_causal"]:
        bias = causal_bias(query)
    if (positions := more.get("position_bias")) is not None:
        bias = positions if bias is None else positions + bias
    scale, rate = more.get("scaling") or query.size(3) ** -0.5, more.get("dropout", 0.0)
    context = training_attention_on_cpu(query, key, value, bias, scale, lambda weights: masked(weights, rate), is_long)
    return context.transpose(1, 2).contiguous(), None
