"""Stopping a run from outside its loop: signals, the heartbeat and the watchdog."""
