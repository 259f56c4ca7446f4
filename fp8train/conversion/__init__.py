"""Turning a model's layers into FP8 modules, in place, and back."""
