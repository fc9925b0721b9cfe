"""Using a trained model of any family."""
