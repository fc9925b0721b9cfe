"""The Conformer encoder (Gulati et al., 2020), with rotary positions."""

from torch import Tensor, nn

from sockeye_like.families.speech.options import RecognizerOptions
from sockeye_like.nn.attention import SelfAttention, padding_bias, rotary_angles
from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.feed_forward import FeedForward
from sockeye_like.nn.norms import NORMS, MaskedBatchNorm
from sockeye_like.nn.transformer import ENCODER


class _Convolution(nn.Module):
    def __init__(self, size: int, kernel_size: int, norm: str) -> None:
        super().__init__()
        self.expand = nn.Linear(size, 2 * size)
        self.depthwise = nn.Conv2d(size, size, (kernel_size, 1), padding=(kernel_size // 2, 0), groups=size)
        self.norm = MaskedBatchNorm(size) if norm == "batch" else nn.LayerNorm(size)
        self.contract = nn.Linear(size, size)

    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        gated = nn.functional.glu(self.expand(states)) * real
        # As an image of one column with its channels last, the states need no copy. As one row they would need none
        # either, but oneDNN never returns from some wide kernels in bfloat16.
        mixed = self.depthwise(gated.unsqueeze(2).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(2)
        mixed = self.norm(mixed, real) if isinstance(self.norm, MaskedBatchNorm) else self.norm(mixed)
        output: Tensor = self.contract(nn.functional.silu(mixed))
        return output


class _Layer(nn.Module):
    def __init__(self, options: RecognizerOptions) -> None:
        super().__init__()
        model = options.model
        size, inner_size = model.transformer_model_size[ENCODER], model.transformer_feed_forward_num_hidden[ENCODER]
        self.first, self.second = (
            FeedForward(size, inner_size, "swish1", False, model.transformer_dropout_act[ENCODER]) for _ in range(2)
        )
        self.attention = SelfAttention(
            size,
            model.transformer_attention_heads[ENCODER],
            model.transformer_dropout_attention[ENCODER],
            model.transformer_key_value_heads[ENCODER],
        )
        self.convolution = _Convolution(size, options.conformer_kernel_size, options.conformer_norm)
        self.before_first, self.before_attention, self.before_convolution, self.before_second, self.final = (
            NORMS[model.transformer_norm](size, 1e-5) for _ in range(5)
        )
        self.dropout = Dropout(model.transformer_dropout_prepost[ENCODER])

    def forward(self, states: Tensor, real: Tensor, bias: Tensor, angles: Tensor) -> Tensor:
        states = self.dropout(self.first(self.before_first(states)) * 0.5, states)
        states = self.dropout(self.attention(self.before_attention(states), bias, angles=angles), states)
        states = self.dropout(self.convolution(self.before_convolution(states), real), states)
        output: Tensor = self.final(self.dropout(self.second(self.before_second(states)) * 0.5, states))
        return output


class Conformer(nn.Module):
    def __init__(self, options: RecognizerOptions) -> None:
        super().__init__()
        self._head_size = (
            options.model.transformer_model_size[ENCODER] // options.model.transformer_attention_heads[ENCODER]
        )
        self.dropout = Dropout(options.model.transformer_dropout_prepost[ENCODER])
        self.layers = nn.ModuleList(_Layer(options) for _ in range(options.model.num_layers[ENCODER]))

    def forward(self, states: Tensor, real: Tensor) -> list[Tensor]:
        """Each layer's output."""
        bias, angles = padding_bias(~real, states.dtype), rotary_angles(states, self._head_size)
        mask = real[:, :, None].to(states.dtype)
        outputs = [self.dropout(states)]
        for layer in self.layers:
            outputs.append(layer(outputs[-1], mask, bias, angles))
        return outputs[1:]
