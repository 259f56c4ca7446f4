"""The model, text and training run behind `fp8train train`. Nothing here is a public name."""
