"""Copies of a user's model, so that nothing we do touches the original."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rangetriton.errors import RangetritonError


def unwrap(model: Any) -> nn.Module:
    """The plain module inside one that is already compiled, exported or protected."""
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if not isinstance(model, nn.Module):
        raise RangetritonError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise RangetritonError(
            "A TorchScript module cannot be captured. Pass the nn.Module it was made from."
        )
    inner = model._modules.get("_orig_mod") or vars(model).get("_unprotected")
    return model if inner is None else unwrap(inner)


def owned_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode, with weights of its own and no gradients."""
    with torch.inference_mode(False):
        return _copy(model, _copied_tensor, {})


def tracing_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode for export. Its weights' values are not to be used.

    A model's own `.view` calls may fail behind channels-last weights, so those get stand-ins.
    """

    def stand_in(tensor: Tensor) -> Tensor:
        if tensor.ndim < 4 or not isinstance(tensor, nn.Parameter):
            return tensor
        return nn.Parameter(tensor.new_empty(()).expand(tensor.shape), requires_grad=False)

    return _copy(model, stand_in, {})


def sharing_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode whose modules always see the original's current weights."""
    tables = [table for module in model.modules() for table in (module._parameters, module._buffers)]
    return _copy(model, lambda tensor: tensor, {id(table): table for table in tables})


def _copied_tensor(tensor: Tensor) -> Tensor:
    clone = tensor.detach().clone()
    return nn.Parameter(clone, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else clone


def _copy(model: nn.Module, replace: Callable[[Tensor], Tensor], memo: dict[int, Any]) -> nn.Module:
    for module in model.modules():
        for tensor in (*module._parameters.values(), *module._buffers.values(), *vars(module).values()):
            if isinstance(tensor, Tensor) and id(tensor) not in memo:
                memo[id(tensor)] = replace(tensor)
    twin = copy.deepcopy(model, memo)
    # Not .eval(), which an exported module refuses.
    for module in twin.modules():
        module.training = False
    return twin
