"""``python -m sockeye_like.average``"""

from sockeye_like.cli.average import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
