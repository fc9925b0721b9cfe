"""``python -m sockeye_like.translate``"""

from sockeye_like.cli.translate import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
