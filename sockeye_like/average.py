"""``python -m sockeye_like.average``"""

from sockeye_like.cli.command import Command
from sockeye_like.cli.options import AverageSettings
from sockeye_like.storage.model_dir import AVERAGE_NAME, BEST_NAME

main = Command("average", AverageSettings, replaces=(BEST_NAME, AVERAGE_NAME))

if __name__ == "__main__":
    main()
