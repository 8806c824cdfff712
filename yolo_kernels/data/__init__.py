"""Pictures, labels and data sets. `Loader` gives augmented batches to a training loop."""

from typing import TYPE_CHECKING

__all__ = ["Loader"]

if TYPE_CHECKING:
    from .loader import Loader
else:

    def __getattr__(name: str) -> object:
        """On first use, since importing the data sets changes Pillow's settings for the whole process."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .loader import Loader

        return Loader
