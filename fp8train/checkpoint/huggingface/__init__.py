"""Hugging Face folders, and what servers need of them."""
