"""Proof that the kernels are right: by running them, and by reading their machine code."""
