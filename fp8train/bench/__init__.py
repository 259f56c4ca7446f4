"""The benchmark suite. Every figure stands beside its peers', taken in the same run."""
