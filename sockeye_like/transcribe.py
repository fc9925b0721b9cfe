"""``python -m sockeye_like.transcribe``"""

from sockeye_like.cli.command import Command
from sockeye_like.inference.options import TranscribeSettings

main = Command("transcribe", TranscribeSettings)

if __name__ == "__main__":
    main()
