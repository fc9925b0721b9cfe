"""``python -m sockeye_like.vocab``"""

from sockeye_like.cli.vocab import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
