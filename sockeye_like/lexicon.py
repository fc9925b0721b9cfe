"""``python -m sockeye_like.lexicon``"""

from sockeye_like.cli.command import Command
from sockeye_like.cli.options import LexiconSettings

main = Command("lexicon", LexiconSettings)

if __name__ == "__main__":
    main()
