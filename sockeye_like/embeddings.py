"""``python -m sockeye_like.embeddings``"""

from sockeye_like.cli.command import Command
from sockeye_like.cli.options import EmbeddingsSettings

main = Command("embeddings", EmbeddingsSettings)

if __name__ == "__main__":
    main()
