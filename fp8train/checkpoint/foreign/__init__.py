"""Other libraries' FP8 files: one module per format, on the shared steps of `reader`."""
