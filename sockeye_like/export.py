"""``python -m sockeye_like.export``"""

from sockeye_like.cli.command import Command
from sockeye_like.cli.options import ExportSettings

main = Command("export", ExportSettings)

if __name__ == "__main__":
    main()
