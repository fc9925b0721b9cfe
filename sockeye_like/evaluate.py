"""``python -m sockeye_like.evaluate``"""

from sockeye_like.cli.command import Command
from sockeye_like.metrics.options import EvaluateSettings

main = Command("evaluate", EvaluateSettings)

if __name__ == "__main__":
    main()
