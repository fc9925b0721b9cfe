"""``python -m sockeye_like.vocab``"""

from sockeye_like.cli.command import Command
from sockeye_like.cli.options import VocabSettings

main = Command("vocab", VocabSettings)

if __name__ == "__main__":
    main()
