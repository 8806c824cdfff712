"""The attention of YOLOv10, 11 and 26 as one deferred call, so that it does not end a model's recording."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...capture import recorder
from ...capture.wrapping import Function, is_switched_on, wrap
from .recognition import base_named, is_known_attention


def _attend(inputs: Sequence[Tensor], _: Any, heads: int, key_width: int, scale: float) -> list[Tensor]:
    """The attended values and the values, as maps. Each head's channels are its query, key and value."""
    (qkv,) = inputs
    images, _, height, width = qkv.shape
    by_head = qkv.flatten(2).unflatten(1, (heads, -1)).mT
    query, key, value = by_head.tensor_split((key_width, 2 * key_width), 3)
    padding = 0, value.shape[3] - key_width
    if qkv.is_cpu and not qkv.requires_grad and padding[1] >= 0:
        # This kernel keeps the weights in the cache. It needs equal widths, and has no second derivative.
        attended = F.scaled_dot_product_attention(
            F.pad(query, padding), F.pad(key, padding), value, scale=scale
        )
    else:
        attended = torch.softmax((scale * query) @ key.mT, -1) @ value
    copies = (x.mT.clone(memory_format=torch.contiguous_format) for x in (attended, value))
    return [x.view(images, -1, height, width) for x in copies]


def _forward(forward: Function, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_plain = len(args) == 1 and not kwargs and recorder.is_plain(args[0]) and args[0].dim() == 4
    if not (is_plain and is_known_attention(block) and type(block.scale) is float):
        return forward(block, *args, **kwargs)
    (x,) = args
    if x.shape[1] != block.num_heads * block.head_dim or 0 in x.shape or getattr(block, "format", None):
        return forward(block, x)
    qkv, constants = block.qkv(x), (block.num_heads, block.key_dim, block.scale)
    attended, value = recorder.deferred_call(_attend, [qkv], [], constants, [(x.shape, qkv.dtype)] * 2)
    return block.proj(attended + block.pe(value))


def _is_recorded(block: nn.Module) -> bool:
    is_compiling = torch.compiler.is_dynamo_compiling()
    return not is_compiling and is_switched_on(block) and recorder.current() is not None


def prepare(module: nn.Module) -> None:
    if (kind := base_named(module, "nn.modules.block", "Attention")) and is_known_attention(module):
        wrap(kind, "forward", _forward, is_on=_is_recorded)
