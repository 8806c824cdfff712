"""The processes that torchrun starts, and the model that they train together."""

import contextlib
import datetime
import gc
import importlib
import os
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import distributed, nn

Value = TypeVar("Value")

_LONGEST_WAIT = datetime.timedelta(hours=3)  # the others wait while the first process scores the model


@contextlib.contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join torchrun's other processes, if there are any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    # DDP imports this module, whose default arguments would keep the group alive for good. Gloo's threads
    # would then outlive it, and now and then abort the interpreter as it exits.
    importlib.import_module("torch.distributed.nn")
    if device.type == "cuda" and distributed.is_nccl_available():
        distributed.init_process_group("nccl", timeout=_LONGEST_WAIT, device_id=device)
    else:
        distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
    yield
    gc.collect()  # a model's recordings, which hold SyncBatchNorm's group, refer to each other
    distributed.destroy_process_group()  # not after an error: it could wait for ever on the others


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def broadcast(value: Value) -> Value:
    """The first process's value, in every process."""
    values = [value]
    if world_size() > 1:
        distributed.broadcast_object_list(values)
    return values[0]


def all_reduce_mean(tensor: torch.Tensor) -> torch.Tensor:
    total = tensor.clone()
    if world_size() > 1:
        distributed.all_reduce(total)
    return total / world_size()


def wrap_in_ddp(model: nn.Module, device: torch.device, sync_bn: bool) -> nn.Module:
    """The model, wrapped so that gradients and, with `sync_bn`, batch statistics span all processes."""
    if world_size() == 1:
        return model
    wrapped = nn.parallel.DistributedDataParallel(model, [device] if device.type == "cuda" else None)
    # Conversion keeps the parameters that DDP has hooked, so it can come second. On a CPU it must: DDP's
    # constructor refuses SyncBatchNorm there, not knowing that the fused op runs it.
    return nn.SyncBatchNorm.convert_sync_batchnorm(wrapped) if sync_bn else wrapped
