"""``python -m sockeye_like.translate``"""

from sockeye_like.cli.command import Command
from sockeye_like.cli.options import TranslateSettings

main = Command("translate", TranslateSettings, can_share=True)

if __name__ == "__main__":
    main()
