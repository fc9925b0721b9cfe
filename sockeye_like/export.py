"""``python -m sockeye_like.export``"""

from sockeye_like.cli.export import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
