"""``python -m sockeye_like.evaluate``"""

from sockeye_like.cli.evaluate import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
