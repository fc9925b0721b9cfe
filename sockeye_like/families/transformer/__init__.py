"""The native translation and language models, which are also Sockeye's."""
