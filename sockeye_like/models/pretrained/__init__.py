"""Pretrained models, which transformers builds. Only these modules import that library."""
