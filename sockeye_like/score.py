"""``python -m sockeye_like.score``"""

from sockeye_like.cli.command import Command
from sockeye_like.cli.options import ScoreSettings

main = Command("score", ScoreSettings, can_share=True)

if __name__ == "__main__":
    main()
