"""The FP8 modules that a user puts in a model. `fp8train` exports the public ones."""
