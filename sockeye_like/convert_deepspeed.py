"""``python -m sockeye_like.convert_deepspeed``, a command of Sockeye's that is not supported."""

from sockeye_like.cli.command import RefusedCommand

main = RefusedCommand("convert_deepspeed")

if __name__ == "__main__":
    main()
