"""Under `accelerate`, all the work of the `ultralytics` package is fused, unless an object opts out."""

from types import ModuleType

from ..families.ultralytics import scope
from .accelerated_models import patch_at_first_call


def install(tasks: ModuleType) -> None:
    scope.Scope.is_on = True
    patch_at_first_call(tasks.BaseModel, scope.is_on)
