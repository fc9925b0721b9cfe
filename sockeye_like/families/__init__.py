"""The model families. Each builds, loads and exports its own kind of model."""
