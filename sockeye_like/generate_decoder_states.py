"""A command of Sockeye's that is refused by name."""

from collections.abc import Sequence

from sockeye_like.compat.flags import refuse_command
from sockeye_like.process.lifecycle import run_command


def main(words: Sequence[str] | None = None) -> None:
    run_command(lambda _: refuse_command("generate_decoder_states"), words)


if __name__ == "__main__":
    main()
