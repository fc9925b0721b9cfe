"""``python -m sockeye_like.transcribe``"""

from sockeye_like.cli.transcribe import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
