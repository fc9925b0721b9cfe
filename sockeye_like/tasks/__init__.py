"""From the flags of a task, its data and a model family to the `Job` that the trainer runs."""
