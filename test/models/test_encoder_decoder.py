import math
import random

import pytest
import torch
from torch import nn

from sockeye_like.models.incremental import Decoding, IncrementalDecoder
from test.tiny_models import SHAPES, VOCABULARY, tiny_model, tokens


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("least_to_pack", [1, 10**9])
def test_cached_decoding_equals_the_full_forward_pass(shape, least_to_pack, monkeypatch):
    """While hypotheses fork, change places and end, and sentences leave. The last positions are past the table."""
    monkeypatch.setattr("sockeye_like.nn.frozen._LEAST_ELEMENTS_TO_PACK", least_to_pack)
    model, generator = tiny_model(**SHAPES[shape]).eval(), random.Random(0)
    source = tokens(5, 2, 7)
    with torch.inference_mode():
        decoding = Decoding(
            IncrementalDecoder(model.target_embedding, model.decoder, model.output), *model.encode(source)
        )
        rows = [(sentence, []) for sentence in range(3)]
        for position in range(50):
            rows = [(sentence, [*past, generator.randrange(4, VOCABULARY)]) for sentence, past in rows]
            sentences, targets = (torch.tensor(column) for column in zip(*rows, strict=True))
            full = model.output(model(source[sentences], targets[:, :, None])[0][:, -1]).log_softmax(-1)
            torch.testing.assert_close(decoding.step(targets[:, -1]), full, rtol=1e-4, atol=1e-5)
            chosen, widths = [], []
            for sentence in sentences.unique().tolist():
                widths.append(0 if position == {0: 9, 1: 4}.get(sentence) else generator.randint(1, 3))
                chosen += generator.choices([row for row, own in enumerate(sentences) if own == sentence], k=widths[-1])
            decoding.select(chosen, widths)
            rows = [rows[row] for row in chosen]


@pytest.mark.parametrize("shape", SHAPES)
def test_padding_changes_nothing(shape):
    model = tiny_model(**SHAPES[shape]).eval()
    source, target = tokens(3, 9), tokens(4, 8)
    torch.testing.assert_close(model(source, target)[0][:1, :4], model(source[:1, :3], target[:1, :4])[0])


def test_the_attention_of_training_equals_the_fused_one():
    rates = {"transformer_dropout_attention": 1e-9, "transformer_dropout_act": 0, "transformer_dropout_prepost": 0}
    model = tiny_model(**rates)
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

    def twin(layer, kind):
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
        memory = twin(layer, nn.TransformerEncoderLayer)(memory, src_key_padding_mask=padding)
    memory = model.encoder.final.norm(memory) if pre_norm else memory
    for layer in model.decoder.layers:
        states = twin(layer, nn.TransformerDecoderLayer)(states, memory, future, memory_key_padding_mask=padding)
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
