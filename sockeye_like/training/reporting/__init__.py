"""The log, the progress bar, TensorBoard and the plot."""
