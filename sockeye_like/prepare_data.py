"""``python -m sockeye_like.prepare_data``"""

from sockeye_like.cli.command import Command
from sockeye_like.tasks.table import prepare_settings

main = Command("prepare_data", prepare_settings())

if __name__ == "__main__":
    main()
