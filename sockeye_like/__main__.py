"""``sockeye-like NAME ...``, the same as ``python -m sockeye_like.NAME ...``."""

import argparse
import importlib
import sys

from sockeye_like.core.version import __version__

COMMANDS = {
    "train": "train a model, or resume a run",
    "prepare_data": "encode a corpus once, for train --prepared-data",
    "translate": "translate text with a model",
    "transcribe": "turn speech into text with a model",
    "score": "score given translations",
    "evaluate": "BLEU, chrF, TER, ROUGE, WER and CER of output files",
    "average": "average checkpoints",
    "lexicon": "make a shortlist, for faster decoding",
    "export": "write a model to ship: for this program, CTranslate2 or transformers",
    "serve": "put models behind LibreTranslate's and OpenAI's HTTP APIs",
    "vocab": "build a vocabulary from text",
    "quantize": "store a model's weights in half precision",
    "rerank": "reorder n-best lists by a metric",
    "embeddings": "show the nearest neighbors of tokens",
    "demo": "make a small corpus, train on it and show its output",
}
#: Commands of Sockeye's, which only say that they are not supported
_REFUSED = ("knn", "generate_decoder_states", "convert_deepspeed")


def main() -> None:
    parser = argparse.ArgumentParser(prog="sockeye-like", description="Train and use sequence models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    # Sockeye's scripts have hyphens, as in sockeye-prepare-data.
    word = sys.argv[1] if sys.argv[1:] else "--help"
    word = word if word.startswith("-") else word.replace("-", "_")
    command = word if word in _REFUSED else parser.parse_args([word]).command
    importlib.import_module(f"sockeye_like.{command}").main(sys.argv[2:])


if __name__ == "__main__":
    main()
