"""``python -m sockeye_like.quantize``"""

from sockeye_like.cli.command import Command
from sockeye_like.cli.options import QuantizeSettings

main = Command("quantize", QuantizeSettings)

if __name__ == "__main__":
    main()
