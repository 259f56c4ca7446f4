"""Seeing what quantization does to a model: during a run, after it, and before it."""

from fp8train.health.comparison import Comparison, compare_recipes
from fp8train.health.monitoring import HealthWarning, Monitor, monitor

__all__ = ["Comparison", "HealthWarning", "Monitor", "compare_recipes", "monitor"]
