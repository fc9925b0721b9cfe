"""What the demo command shows for each task."""
