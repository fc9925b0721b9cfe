"""Whole models, built from the layers in `nn`."""
