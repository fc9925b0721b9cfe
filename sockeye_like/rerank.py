"""``python -m sockeye_like.rerank``"""

from sockeye_like.cli.command import Command
from sockeye_like.metrics.options import RerankSettings

main = Command("rerank", RerankSettings)

if __name__ == "__main__":
    main()
