"""A transformers network as a `TextModel`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.device import cuda
from sockeye_like.families.hf.module import AfterEncoder, HfModule
from sockeye_like.families.hf.quirks import QUIRKS, quirks_of
from sockeye_like.families.text.model import Decoding, beside_steps
from sockeye_like.losses.cross_entropy import CappedLinear
from sockeye_like.nn.fast_paths import copy_for_decoding

_BIAS_NAME = "final_logits_bias"


class HfTextModel(HfModule):
    """A source is padded with -1, since a prompt may hold the id that the model pads with.

    A decoder-only model finds the prompt at the head of `target` in the forward pass, and in `source` for decoding.
    """

    factor_outputs: Sequence[nn.Module] = ()

    def __init__(self, network: Any) -> None:
        super().__init__(network, network.get_output_embeddings())
        config, path_of = network.config, {module: name for name, module in network.named_modules()}
        self._encoder = path_of[network.get_encoder()] if config.is_encoder_decoder else None
        self._decoder = path_of[network.get_decoder() if config.is_encoder_decoder else network.base_model]
        self.embeddings_name = f"{path_of[network.get_decoder().get_input_embeddings()]}.weight"
        self._scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0
        self._pad = getattr(config, "pad_token_id", None) or 0
        if hasattr(network, _BIAS_NAME):
            # The loss and the search apply the output layer alone.
            bias = getattr(network, _BIAS_NAME)[0].to(network.dtype)
            self.output.bias = nn.Parameter(bias, requires_grad=False)
        if cap := getattr(config, "final_logit_softcapping", None):
            self.output.__class__, self.output.cap = CappedLinear, cap
        embeddings = network.get_input_embeddings()
        for module in self.modules():
            if "Sinusoidal" in type(module).__name__:
                module.requires_grad_(False)
                # M2M100's table is a buffer, which stays float32 when the weights are halved.
                module.register_forward_hook(lambda _, __, positions: positions.to(embeddings.weight.dtype))
        self.eval()

    def forward(self, source: Tensor, target: Tensor) -> tuple[Tensor]:
        with self._computing(target):
            memory = {}
            if self._encoder:
                states, mask = self._encode(source)
                memory = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
            ids = target[:, :, 0]
            if self._encoder or torch.is_grad_enabled() or not _has_lone_last_query(ids):
                return (self.decode(ids, use_cache=False, **memory)[0],)
            return (self.decode(nn.functional.pad(ids, (0, 1)), use_cache=False)[0][:, :-1],)

    def decode(self, ids: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """The hidden states for the output layer, and the cache."""
        with self._computing(ids):
            outputs = self.get_submodule(self._decoder)(input_ids=ids, **inputs)
        hidden = self._for_output(outputs.last_hidden_state)
        return hidden if self._scale == 1 else hidden * self._scale, outputs.get("cache")

    def cached_decoder(self) -> Callable[[Tensor], Decoding]:
        model = copy_for_decoding(self)

        def start(source: Tensor) -> Decoding:
            if model._encoder:
                with model._computing(source):
                    return AfterEncoder(model, *model._encode(source))
            return _AfterPrompt(model, *model._unpadded(source))

        return start

    def trained_and_decoded_states(self) -> list[tuple[Tensor, Tensor]]:
        """An example in both ways, to check a modified model by."""
        source, target = torch.randint(3, 9, (2, 2, 4, 1))
        whole = self(source, target if self._encoder else torch.cat((source, target), 1))[0][:, -target.size(1) :]
        return [beside_steps(whole, self.cached_decoder()(source), target[:, :, 0])]

    def _unpadded(self, source: Tensor) -> tuple[Tensor, Tensor]:
        mask = source[:, :, 0] >= 0
        return source[:, :, 0].where(mask, self._pad), mask

    def _encode(self, source: Tensor) -> tuple[Tensor, Tensor]:
        ids, mask = self._unpadded(source)
        return self.get_submodule(str(self._encoder))(input_ids=ids, attention_mask=mask).last_hidden_state, mask


class _AfterPrompt:
    """The `Decoding` of a decoder-only model. Prompts are padded on the left."""

    def __init__(self, model: HfTextModel, prompt: Tensor, mask: Tensor) -> None:
        self._model, self._mask = model, mask
        self._prompt: Tensor | None = prompt
        self._cache: Any = None

    def step(self, tokens: Tensor) -> Tensor:
        ids = tokens[:, None] if self._prompt is None else torch.cat((self._prompt, tokens[:, None]), 1)
        self._prompt, self._mask = None, nn.functional.pad(self._mask, (0, 1), value=True)
        if _has_lone_last_query(ids):
            ids, self._mask = nn.functional.pad(ids, (1, 0)), nn.functional.pad(self._mask, (1, 0))
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.size(1) :]
        hidden, self._cache = self._model.decode(
            ids, attention_mask=self._mask, position_ids=positions, cache=self._cache, use_cache=True
        )
        return hidden[:, -1]

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        if list(rows) != list(range(len(self._mask))):
            parents = cuda.indices(rows, self._mask.device)
            self._cache.reorder_cache(parents)
            self._mask = self._mask[parents]


def _has_lone_last_query(ids: Tensor) -> bool:
    """Whether the rows need one more position, of padding.

    CUDA's memory-efficient attention takes queries in blocks of 32 or more. Outside of training, a query that is alone
    in the last block gets the first one's mask, if all heads share their keys (pytorch/pytorch#191937).
    """
    return cuda.is_gpu(ids.device) and ids.size(1) > 1 and ids.size(1) % 32 == 1


def try_architecture(network: Any) -> None:
    """Some architectures change the logits after the output layer, look ahead, or cannot take padding."""
    if quirks_of(network.config).is_tested:
        return
    try:
        with torch.inference_mode():
            theirs, ours = _logits_of_an_example(network)
        tolerance = (1e-3 if theirs.dtype == torch.float32 else 0.05) * theirs.abs().max()
        if all((logits - theirs).abs().max() <= tolerance for logits in ours):
            return
        cause = "its logits differ from transformers' own"
    except (TypeError, ValueError, RuntimeError, AttributeError, LookupError) as error:
        cause = " ".join(str(error).split())[:200]
    raise UserError(
        f"The architecture {type(network).__name__} was tried and does not work here: {cause}. These do: "
        f"{', '.join(name for name, quirks in QUIRKS.items() if quirks.is_tested)}. Trainer can train any module."
    )


def _logits_of_an_example(network: Any) -> tuple[Tensor, list[Tensor]]:
    """Returns transformers' logits, and ours from the forward pass and from decoding."""
    has_encoder = network.config.is_encoder_decoder
    source, target = torch.tensor([[3, 4, 5], [6, 7, 8]]), torch.tensor([[4, 3], [5, 6]])
    row = target[:1] if has_encoder else torch.cat((source, target), 1)[:1]
    theirs = network(input_ids=source[:1], decoder_input_ids=row) if has_encoder else network(input_ids=row)
    model = HfTextModel(network)
    whole = model(source[:1, :, None], row[:, :, None])[0][0, -2:]
    padded = nn.functional.pad(source, (0, 1) if has_encoder else (1, 0), value=-1)
    decoding = model.cached_decoder()(padded[:, :, None])
    first = decoding.step(target[:, 0])[0]
    decoding.select([0, 0], [2, 0])
    stepped = torch.stack((first, decoding.step(target[[0, 0], 1])[1]))
    ours = [model.output(whole), model.output(stepped)]
    if hasattr(network, _BIAS_NAME):
        network.get_output_embeddings().bias = None
    return theirs.logits[0, -2:], ours


def in_their_layout(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives the output bias both its names. A network takes the one that it has."""
    return weights | ({_BIAS_NAME: weights["lm_head.bias"][None].clone()} if "lm_head.bias" in weights else {})
