"""The output folder: training states, weight files and metrics."""
