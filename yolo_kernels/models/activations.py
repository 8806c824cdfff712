"""Activations as a model YAML spells them, such as `nn.LeakyReLU(0.1)`."""

import ast
import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

ACTIVATIONS: dict[str, type[nn.Module]] = {
    kind.__name__: kind
    for kind in (
        nn.SiLU,
        nn.LeakyReLU,
        nn.ReLU,
        nn.ReLU6,
        nn.Hardswish,
        nn.Mish,
        nn.ELU,
        nn.GELU,
        nn.SELU,
        nn.CELU,
        nn.Softplus,
        nn.Sigmoid,
        nn.Hardsigmoid,
        nn.Tanh,
        nn.Hardtanh,
        nn.Identity,
    )
}

DEFAULT_ACTIVATION = "nn.SiLU()"


def parse_activation(text: str) -> nn.Module:
    """Build the activation that `text` spells. The text is parsed, never run."""
    try:
        call: Any = ast.parse(text.strip(), mode="eval").body
        kind = ACTIVATIONS[ast.unparse(call.func).removeprefix("torch.").removeprefix("nn.")]
        activation = kind(
            *map(ast.literal_eval, call.args),
            **{keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords},
        )
    except (AttributeError, KeyError, RecursionError, SyntaxError, TypeError, ValueError):
        known = ", ".join(f"nn.{name}()" for name in ACTIVATIONS)
        raise ValueError(f"unknown activation {text!r}; use one of {known}, with literal arguments") from None
    if hasattr(activation, "inplace"):
        activation.inplace = True  # type: ignore[assignment]
    return activation


def activation_options(name: str) -> list[str]:
    """The arguments that an activation's constructor takes, and keeps as attributes."""
    parameters = inspect.signature(ACTIVATIONS[name]).parameters
    return [option for option in parameters if option not in ("args", "kwargs")]


def spell_activation(name: str, attributes: Mapping[str, Any]) -> str:
    """The text that `parse_activation` turns into an activation of this class, with these attributes."""
    options = [
        f"{option}={attributes[option]!r}"
        for option in activation_options(name)
        if option in attributes and option != "inplace"
    ]
    return f"nn.{name}({', '.join(options)})"
