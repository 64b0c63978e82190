"""Make training through a protected module a clear error, not a silent lack of gradients."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from rangetriton.errors import RangetritonError


def refuse_training() -> NoReturn:
    raise RangetritonError(
        "A protected module cannot be trained. Train the original model, then calibrate again."
    )


class Untrainable(torch.autograd.Function):
    """Passes a result on, and raises if a gradient is asked of it."""

    @staticmethod
    def forward(context: Any, result: Tensor, trainable: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        refuse_training()
