"""Speed, memory and endurance. Run each as ``python -m benchmarks.NAME`` from the checkout, on a quiet machine."""
