"""The embeddings command."""

import sys

import torch

from sockeye_like.cli import Invocation
from sockeye_like.cli.options import EmbeddingsSettings
from sockeye_like.core.errors import UserError
from sockeye_like.data.tables.formats import read_plain_lines
from sockeye_like.families.transformer.family import Transformer
from sockeye_like.storage.lines import is_blank
from sockeye_like.storage.outputs import writing_lines


def run(settings: EmbeddingsSettings, invocation: Invocation) -> None:
    invocation.guard.add_inputs([sys.stdin])

    with writing_lines(None) as write:
        stored, is_target = Transformer.read(settings.model, settings.checkpoint), settings.side == "target"
        if not (embedding := stored.model.target_embedding if is_target else stored.model.source_embedding):
            raise UserError("A language model has only --side target.")
        tokenizer, table = stored.tokenizers[is_target], embedding.weight.detach()
        table, tokens = torch.nn.functional.normalize(table) if settings.norm else table, tokenizer.vocabulary.tokens
        for line in (line for line in read_plain_lines(None, settings.encoding) if not is_blank(line)):
            write([f"Input: {line.rstrip()}"])
            for index in tokenizer.vocabulary.encode(tokenizer.splitter.split(line)):
                similarities = table @ table[index]
                similarities[index] = -torch.inf
                shares, others = (similarities / settings.gamma).softmax(0).topk(min(settings.k, len(tokens) - 1))
                nearest = zip(others.tolist(), shares.tolist(), strict=True)
                write([f"{tokens[index]} id={index}"])
                write(f"  {tokens[other]} id={other} sim={share:.4f}" for other, share in nearest)
            write([""])
