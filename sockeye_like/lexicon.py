"""``python -m sockeye_like.lexicon``"""

from sockeye_like.cli.lexicon import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
