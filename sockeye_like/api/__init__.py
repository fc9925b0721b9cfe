"""The Python interface. `sockeye_like` itself exports it."""
