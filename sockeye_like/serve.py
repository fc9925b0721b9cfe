"""``python -m sockeye_like.serve``"""

from sockeye_like.cli.serve import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
