"""``python -m sockeye_like.generate_decoder_states``, a command of Sockeye's that is not supported."""

from sockeye_like.cli.command import RefusedCommand

main = RefusedCommand("generate_decoder_states")

if __name__ == "__main__":
    main()
