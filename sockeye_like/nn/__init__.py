"""Layers: tensors in, tensors out. Each can be traced once and then run on any shape."""
