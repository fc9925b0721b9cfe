"""``python -m sockeye_like.prepare_data``"""

from sockeye_like.cli.prepare_data import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
