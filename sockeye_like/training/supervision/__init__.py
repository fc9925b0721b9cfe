"""Stopping a run from outside its loop: signals and the watchdog."""
