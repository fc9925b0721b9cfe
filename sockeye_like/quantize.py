"""``python -m sockeye_like.quantize``"""

from sockeye_like.cli.quantize import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
