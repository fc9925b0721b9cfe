"""One small reader for each layout of a speech corpus. All give the same recordings."""
