"""``python -m sockeye_like.serve``"""

from sockeye_like.cli.command import Command
from sockeye_like.serving.options import ServeSettings

main = Command("serve", ServeSettings)

if __name__ == "__main__":
    main()
