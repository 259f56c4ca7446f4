"""Whole training state as safetensors plus JSON, in place of a pickle."""
