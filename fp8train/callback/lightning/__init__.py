"""`FP8Callback` and what it needs of a Lightning Trainer."""
