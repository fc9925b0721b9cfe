"""Devices, process settings, logging, locks and atomic files."""
