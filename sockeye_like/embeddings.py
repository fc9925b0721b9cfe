"""``python -m sockeye_like.embeddings``"""

from sockeye_like.cli.embeddings import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
