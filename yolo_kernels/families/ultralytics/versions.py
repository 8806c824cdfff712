"""The functions of the package that we know. No two known versions differ in behaviour.

known.json holds each version's hash. `python -m tests.known_versions` checks a release and adds it.
"""

from pathlib import Path

from ..fingerprints import NoTraits, Role

KNOWN = Path(__file__).with_name("known.json")

# The logger only warns. NumPy serves arguments that are not tensors.
LOSS = Role(KNOWN, "loss", NoTraits, ignored="LOGGER np")
"""`v8DetectionLoss.loss`, and the other methods of it, of its assigner and of its box loss."""
LOSS_CALLER = Role(KNOWN, "loss caller", NoTraits)
"""The code between a model's `loss` and that of `v8DetectionLoss`. It only hands the predictions on."""
# These serve the time limit and rotated boxes. `TorchNMS.nms` is matched by itself.
NMS = Role(KNOWN, "nms", NoTraits, ignored="time LOGGER np batch_probiou TorchNMS", has_free_defaults=True)
HEAD = Role(KNOWN, "head", NoTraits)
"""`Detect.forward` with the methods that it reaches, and `DFL.forward`."""
ATTENTION = Role(KNOWN, "attention", NoTraits)
MODEL_LOOP = Role(KNOWN, "model loop", NoTraits)
BLOCK = Role(KNOWN, "block", NoTraits)
# The ignored names read files, log, and serve settings and labels that run as written.
_UNUSED = "imread LOGGER SemanticFormat resample_segments segment2box bbox_ioa to_4tuple xyxyxyxy2xywhr"
DATA = Role(KNOWN, "data", NoTraits, ignored=f"{_UNUSED} polygons2masks polygons2masks_overlap")
"""The methods of the data set, of one of its transforms, or of its containers for boxes."""
