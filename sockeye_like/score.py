"""``python -m sockeye_like.score``"""

from sockeye_like.cli.score import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
