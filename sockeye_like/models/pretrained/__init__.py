"""Pretrained models, which transformers builds."""
