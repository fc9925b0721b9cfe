"""``python -m sockeye_like.knn``, a command of Sockeye's that is not supported."""

from sockeye_like.cli.command import RefusedCommand

main = RefusedCommand("knn")

if __name__ == "__main__":
    main()
