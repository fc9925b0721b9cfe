"""``python -m sockeye_like.rerank``"""

from sockeye_like.cli.rerank import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
