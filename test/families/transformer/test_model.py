import dataclasses
import math
import random

import pytest
import torch
from torch import nn

from sockeye_like.families.transformer.model import EncoderDecoder
from test.helpers.tiny_models import SHAPES, VOCABULARY, tiny_model, tokens


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("least_to_pack", [1, 10**9])
def test_cached_decoding_equals_the_full_forward_pass(shape, least_to_pack, monkeypatch):
    """While hypotheses fork, change places and end, and sentences leave. The last positions are past the table."""
    monkeypatch.setattr("sockeye_like.nn.fast_paths._LEAST_ELEMENTS_TO_PACK", least_to_pack)
    model, generator = tiny_model(**SHAPES[shape]).eval(), random.Random(0)
    source = tokens(5, 2, 7)
    with torch.inference_mode():
        decoding = model.cached_decoder()(source)
        rows = [(sentence, []) for sentence in range(3)]
        for position in range(50):
            rows = [(sentence, [*past, generator.randrange(4, VOCABULARY)]) for sentence, past in rows]
            sentences, targets = (torch.tensor(column) for column in zip(*rows, strict=True))
            full = model(source[sentences], targets[:, :, None])[0][:, -1]
            torch.testing.assert_close(decoding.step(targets[:, -1]), full, rtol=1e-4, atol=1e-5)
            chosen, widths = [], []
            for sentence in sentences.unique().tolist():
                widths.append(0 if position == {0: 9, 1: 4}.get(sentence) else generator.randint(1, 3))
                chosen += generator.choices(
                    [row for row, owner in enumerate(sentences) if owner == sentence], k=widths[-1]
                )
            decoding.select(chosen, widths)
            rows = [rows[row] for row in chosen]


@pytest.mark.parametrize("shape", SHAPES)
def test_padding_changes_nothing(shape):
    model = tiny_model(**SHAPES[shape]).eval()
    source, target = tokens(3, 9), tokens(4, 8)
    torch.testing.assert_close(model(source, target)[0][:1, :4], model(source[:1, :3], target[:1, :4])[0])


def test_any_id_may_be_the_padding():
    model = EncoderDecoder(dataclasses.replace(tiny_model().shape, pad_id=7)).eval()
    source, target = torch.tensor([[0, 1, 0, 7, 7]])[:, :, None], tokens(4)
    torch.testing.assert_close(model(source, target), model(source[:, :3], target))
    assert not torch.allclose(model(source, target)[0], model(source[:, :2], target)[0])


def test_the_cache_holds_only_the_key_value_heads():
    model = tiny_model(transformer_key_value_heads=1).eval()
    with torch.inference_mode():
        decoding = model.cached_decoder()(tokens(5, 2))
        for _ in range(3):
            decoding.step(torch.tensor([4, 5]))
    rows, head_size = 2, 4
    for cache in decoding.caches:
        assert cache.past.numel() == 2 * rows * 3 * head_size
        assert [part.shape for part in cache.memory] == [(rows, 1, 5, head_size)] * 2


def test_rotary_rms_and_grouped_heads_against_their_definitions():
    model = tiny_model(**SHAPES["rotary, rms, grouped"], num_layers=1).double().eval()
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    weights, source, target = model.state_dict(), tokens(6), tokens(50)

    def rms(states, name):
        return states / (states.square().mean(1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.norm.weight"]

    def rotated(head):
        """As complex numbers, whose real parts are the first half of the head."""
        angles = torch.arange(len(head))[:, None] * torch.tensor([1, 0.01])
        return torch.view_as_real(torch.complex(*head.chunk(2, 1)) * torch.exp(1j * angles)).flatten(1)

    def attention(queries, keys_and_values, name, rotate=lambda head: head, causal=False):
        (keys, values), contexts = (part.split(4, 1) for part in keys_and_values.chunk(2, 1)), []
        for number, query in enumerate(queries.split(4, 1)):
            shared = number * len(keys) // 4
            scores = rotate(query) @ rotate(keys[shared]).T / 2
            if causal:
                scores += torch.full_like(scores, -math.inf).triu(1)
            contexts.append(scores.softmax(1) @ values[shared])
        return torch.cat(contexts, 1) @ weights[f"{name}.output.weight"].T

    def stack(side, ids, memory=None):
        layer, states = f"{side}.layers.0", 4 * weights["output.weight"][ids[0, :, 0]]
        projected = (
            rms(states, f"{layer}.before_self_attention") @ weights[f"{layer}.self_attention.query_key_value.weight"].T
        )
        states = states + attention(
            projected[:, :16], projected[:, 16:], f"{layer}.self_attention", rotated, side == "decoder"
        )
        if memory is not None:
            name = f"{layer}.cross_attention"
            queries = rms(states, f"{layer}.before_cross_attention") @ weights[f"{name}.query.weight"].T
            states = states + attention(queries, memory @ weights[f"{name}.key_value.weight"].T, name)
        states = states + model.get_submodule(f"{layer}.feed_forward")(rms(states, f"{layer}.before_feed_forward"))
        return rms(states, f"{side}.final")

    expected = stack("decoder", target, stack("encoder", source))
    torch.testing.assert_close(model(source, target)[0][0], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", ["default", "rotary, rms, grouped"])
def test_the_attention_of_training_equals_the_fused_one(shape):
    rates = {"transformer_dropout_attention": 1e-9, "transformer_dropout_act": 0, "transformer_dropout_prepost": 0}
    model = tiny_model(**SHAPES[shape], **rates)
    inputs = tokens(3, 9), tokens(4, 8)
    torch.testing.assert_close(model.train()(*inputs), model.eval()(*inputs))


@pytest.mark.parametrize("pre_norm", [True, False])
def test_against_torchs_own_layers(pre_norm):
    model = tiny_model(**SHAPES["default" if pre_norm else "post-norm"]).eval()
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    source, target = tokens(3, 9), tokens(8, 8)

    def embedded(ids):
        angles = [[position / 10000 ** (2 * i / 16) for i in range(8)] for position in range(ids.shape[1])]
        table = torch.tensor([[*map(math.sin, row), *map(math.cos, row)] for row in angles])
        return 4 * model.output.weight[ids[:, :, 0]] + table

    def as_torchs(layer, kind):
        theirs = kind(16, 4, 20, dropout=0.0, layer_norm_eps=1e-6, batch_first=True, norm_first=pre_norm)
        theirs.linear1, theirs.linear2 = layer.feed_forward.expand, layer.feed_forward.contract
        theirs.self_attn.in_proj_weight.data = layer.self_attention.query_key_value.weight
        theirs.self_attn.out_proj.weight = layer.self_attention.output.weight
        sublayers = ["self_attention", "feed_forward"]
        if kind is nn.TransformerDecoderLayer:
            sublayers.insert(1, "cross_attention")
            cross = layer.cross_attention
            theirs.multihead_attn.in_proj_weight.data = torch.cat((cross.query.weight, cross.key_value.weight))
            theirs.multihead_attn.out_proj.weight = cross.output.weight
        for number, name in enumerate(sublayers, 1):
            setattr(theirs, f"norm{number}", getattr(layer, f"{'before' if pre_norm else 'after'}_{name}").norm)
        return theirs

    padding, future = source[:, :, 0] == 0, torch.ones(8, 8, dtype=torch.bool).triu(1)
    memory, states = embedded(source), embedded(target)
    for layer in model.encoder.layers:
        memory = as_torchs(layer, nn.TransformerEncoderLayer)(memory, src_key_padding_mask=padding)
    memory = model.encoder.final.norm(memory) if pre_norm else memory
    for layer in model.decoder.layers:
        states = as_torchs(layer, nn.TransformerDecoderLayer)(states, memory, future, memory_key_padding_mask=padding)
    states = model.decoder.final.norm(states) if pre_norm else states
    torch.testing.assert_close(model(source, target)[0], states, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("tying", "embeddings_tied", "output_tied"),
    [("none", False, False), ("src_trg", True, False), ("trg_softmax", False, True), ("src_trg_softmax", True, True)],
)
def test_tying(tying, embeddings_tied, output_tied):
    model = tiny_model(weight_tying_type=tying)
    assert (model.source_embedding.weight is model.target_embedding.weight) == embeddings_tied
    assert (model.output.weight is model.target_embedding.weight) == output_tied
    bound = math.sqrt(6 / (VOCABULARY + 16)) if output_tied else 0.07
    assert 0.9 * bound < model.target_embedding.weight.abs().max() <= bound
