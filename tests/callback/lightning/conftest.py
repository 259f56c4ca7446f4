import warnings

import pytest


@pytest.fixture(autouse=True)
def _in_a_scratch_directory(tmp_path, monkeypatch):
    """Lightning writes to the working directory, and advises on data loaders and log intervals."""
    monkeypatch.chdir(tmp_path)
    for advice in ("does not have many workers", "LeafSpec", "no `val_dataloader`"):
        warnings.filterwarnings("ignore", f".*{advice}")
