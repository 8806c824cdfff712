"""The detector: a list of layers that ends in a Detect."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from .architectures import ARCHITECTURES, NAMES
from .augmentation import predict_augmented
from .blocks import Conv
from .config import Config, blame, clean
from .folding import fold, is_foldable
from .head import Detect
from .hyperparameters import DEFAULT_HYPERPARAMETERS
from .layers import build_layers, connect, select


class DetectionModel(nn.Module):
    """An anchor-based YOLO, built from a configuration in upstream's format.

    Each layer of `model` has its index in `i` and its sources in `f`. `save` lists the layers whose
    outputs are read by any but the next.
    """

    def __init__(
        self, config: Mapping[str, Any], nc: int | None = None, in_channels: int | None = None
    ) -> None:
        super().__init__()
        config = clean(config, nc, in_channels)
        self._adopt(config, *build_layers(config))

    @classmethod
    def from_layers(cls, config: Config, layers: nn.Sequential, sources: Sequence[Any]) -> "DetectionModel":
        """A model of layers that exist already, such as a checkpoint's. `sources` has each one's `from`."""
        model = cls.__new__(cls)
        nn.Module.__init__(model)
        model._adopt(config, layers, connect(layers, sources))
        return model

    def _adopt(self, config: Config, layers: nn.Sequential, save: list[int]) -> None:
        self.yaml, self.model, self.save = config, layers, save
        self.nc: int = self.yaml["nc"]
        self.names = [str(index) for index in range(self.nc)]
        self.hyp: dict[str, Any] = dict(DEFAULT_HYPERPARAMETERS)

    @property
    def head(self) -> Detect:
        return cast(Detect, self.model[-1])

    @property
    def stride(self) -> Tensor:
        """The pixels per cell on each level."""
        return self.head.stride

    def forward(self, x: Tensor, augment: bool = False) -> Any:
        """Return what Detect returns or, with test-time augmentation, `(decoded, None)`."""
        if augment:
            return predict_augmented(lambda view: self._forward_once(view)[0], x, self.head), None
        return self._forward_once(x)

    def _forward_once(self, x: Tensor) -> Any:
        saved: list[Tensor | None] = []
        layer: Any
        for layer in self.model:
            # The latest output is at hand whether or not it was saved.
            x = layer(select(layer.f, [*saved[:-1], x]))
            # Under torch 2.6's Dynamo, `in` is wrong once another model has been compiled.
            saved.append(x if any(index == layer.i for index in self.save) else None)
        return x

    def fuse(self) -> "DetectionModel":
        """Fold each Conv's batch normalisation into its convolution, in place, for inference.

        A Conv with hooks, edited code or other layers inside is left as it is.
        """
        for block in list(self.modules()):
            if isinstance(block, Conv) and is_foldable(block):
                fold(block)
        return self


def blank(config: Mapping[str, Any]) -> DetectionModel:
    """A model on the CPU to load weights into. Making it leaves the random state alone."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return DetectionModel(config)


def build(
    source: str | os.PathLike[str] | Mapping[str, Any], nc: int | None = None, in_channels: int | None = None
) -> DetectionModel:
    """Build a freshly initialised model, in training mode.

    Args:
        source: One of `NAMES`, the path of a YAML file in upstream's format, or such a file's contents.
        nc: The number of classes, in place of the configuration's.
        in_channels: The channels of an image, in place of the configuration's `ch`, which defaults to 3.

    Raises:
        FileNotFoundError: `source` is neither a name nor a file.
        ValueError: The configuration is wrong. The message names the key or the row.
    """
    if isinstance(source, Mapping):
        return DetectionModel(source, nc, in_channels)
    if isinstance(source, str) and source in ARCHITECTURES:
        return DetectionModel(ARCHITECTURES[source](), nc, in_channels)
    path = Path(source)
    if not path.is_file():
        raise FileNotFoundError(f"{str(path)!r} is neither a file nor one of {', '.join(NAMES)}")
    from .yaml_files import read_yaml  # PyYAML is slow to import

    with blame(path):  # only a model's comments can be in another encoding
        return DetectionModel(read_yaml(path, errors="replace"), nc, in_channels)
