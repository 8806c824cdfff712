from pathlib import Path

import pytest
import torch


@pytest.fixture
def images():
    return torch.rand(2, 3, 64, 96)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle.pt"


@pytest.fixture(scope="session")
def upstream_folder(upstream):
    return Path(upstream("models.yolo").__file__).parent


@pytest.fixture
def upstream_model(upstream, monkeypatch):
    """Builds the oracle's model. Its `activation` key sets a class attribute, put back afterwards."""
    yolo = upstream("models.yolo")
    monkeypatch.setattr(yolo.Conv, "default_act", yolo.Conv.default_act)
    monkeypatch.setattr(yolo.DetectionModel, "info", lambda *arguments: None)
    return yolo.DetectionModel
