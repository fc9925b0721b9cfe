"""The process of a command: its exit status, signals, log, pipes and launcher."""
