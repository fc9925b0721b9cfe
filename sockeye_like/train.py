"""The train command, and `train` for Python."""

from collections.abc import Sequence

from sockeye_like.api.train import TrainConfig, train
from sockeye_like.process.lifecycle import keep_freed_memory, limit_kernel_caches, run_command, use_huge_pages

__all__ = ["TrainConfig", "train"]


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    use_huge_pages()
    limit_kernel_caches()
    run_command(train, words)


if __name__ == "__main__":
    main()
