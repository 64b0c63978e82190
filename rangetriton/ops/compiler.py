"""How the package calls `torch.compile`."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

INDUCTOR_OPTIONS: dict[str, Any] = {
    # Freezing would bake weights in, and fold normalisation into them.
    "freezing": False,
    # Values are judged as the dtype stores them, so roundings must not be optimised away.
    "emulate_precision_casts": True,
}
_SERIAL = itertools.count()


def compile_apart(function: Callable[..., Any], dynamic: bool, **options: Any) -> Callable[..., Any]:
    """Compile `function` under a code object of its own, which is what Dynamo's recompile limit counts."""
    name = f"{function.__name__}_{next(_SERIAL)}"
    code = function.__code__.replace(co_name=name, co_qualname=name)
    twin = types.FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)
    return torch.compile(twin, dynamic=dynamic, options=INDUCTOR_OPTIONS | options)
