"""Let a protected module's `forward` show the parameters of the model's own.

Exporters read them to match `dynamic_shapes` with the arguments, and to name the inputs.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch


class SignedAsModel:
    """Decorates a method of `Protected` that takes `*args` and `**kwargs`."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, module: Any, owner: type | None = None) -> Callable[..., Any]:
        if module is None:
            return self.method
        if torch.compiler.is_dynamo_compiling():
            return functools.partial(self.method, module)
        return types.MethodType(_signed(self.method, type(module._unprotected).forward), module)


@functools.lru_cache(maxsize=64)
def _signed(method: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def signed(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    signed.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return signed
