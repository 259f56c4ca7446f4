import gc

import huggingface_hub
import pytest


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """TRL would send telemetry, and PEFT would look for a base model on the Hub."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each `train()` collects garbage, which would take longer than the training."""
    gc.freeze()
    yield
    gc.unfreeze()
