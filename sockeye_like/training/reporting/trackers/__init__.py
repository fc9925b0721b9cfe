"""Where a run's settings and metrics go: TensorBoard, MLflow, and Weights & Biases."""
