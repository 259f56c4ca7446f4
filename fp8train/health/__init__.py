"""Seeing what quantization does to a model: during a run, after it, and before it."""

from fp8train.health.monitoring import HealthWarning, Monitor, monitor

__all__ = ["HealthWarning", "Monitor", "monitor"]
