"""What is particular to each family of models: its head, loss, NMS, data set and training scripts.

This module imports neither torch nor a family, since `accelerate` reads it before a script starts.
"""

from typing import NamedTuple


class Trigger(NamedTuple):
    """Once a program has imported `module`, and if that defines `name`, call `installer.install` on it."""

    module: str
    """The module's name, or the end of it: a clone's `utils.loss` is the package's `yolov5.utils.loss`."""
    name: str
    installer: str
    """A module of yolo_kernels."""


TRIGGERS = (
    Trigger("models.yolo", "Model", "patching.accelerated_models"),
    Trigger("utils.loss", "ComputeLoss", "families.yolov5.swaps.loss"),
    Trigger("utils.segment.loss", "ComputeLoss", "families.yolov5.swaps.targets"),
    Trigger("utils.general", "non_max_suppression", "families.yolov5.swaps.nms"),
    Trigger("utils.torch_utils", "ModelEMA", "families.yolov5.swaps.ema"),
    Trigger("utils.dataloaders", "LoadImagesAndLabels", "families.yolov5.swaps.dataset"),
    Trigger("utils.datasets", "LoadImagesAndLabels", "families.yolov5.swaps.dataset"),  # before May 2022
    Trigger("ultralytics.data.dataset", "YOLODataset", "families.ultralytics.swaps.dataset"),
    Trigger("ultralytics.nn.tasks", "BaseModel", "patching.accelerated_ultralytics"),
    Trigger("ultralytics.engine.model", "Model", "families.ultralytics.engine"),
    Trigger("ultralytics.engine.trainer", "BaseTrainer", "families.ultralytics.engine"),
    Trigger("ultralytics.utils.dist", "generate_ddp_file", "families.ultralytics.engine"),
    Trigger("ultralytics.utils.loss", "v8DetectionLoss", "families.ultralytics.swaps.loss"),
    Trigger("ultralytics.utils.nms", "non_max_suppression", "families.ultralytics.swaps.nms"),
)
