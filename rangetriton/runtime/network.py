"""A model as its regions: the whole of it, or the largest submodules that can be captured."""

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rangetriton import samples, trees
from rangetriton.bounds import Bounds, Selection
from rangetriton.errors import BoundsError, CaptureError, RangetritonError
from rangetriton.graph.analysis import Analysis
from rangetriton.graph.copies import sharing_copy
from rangetriton.graph.layers import join
from rangetriton.runtime.regions import Fit, Region

# Runs a region's graph on its input tensors, and returns its output tensors.
Handler = Callable[[Region, Fit, list[Tensor]], list[Tensor]]
_current: contextvars.ContextVar[tuple[Handler, int]] = contextvars.ContextVar("rangetriton_call")


class Network:
    def __init__(self, model: nn.Module, regions: Mapping[str, Region]) -> None:
        self.model, self.regions = model, dict(regions)
        self.whole, self.modules = self.regions.get(""), list(model.modules())
        links: list[Any] = [
            (m._modules, name, child) for m in model.modules() for name, child in m._modules.items()
        ]
        self._tables, self._names, self._children = ([link[i] for link in links] for i in range(3))
        # The code between regions runs as the user wrote it, in a copy whose regions are redirected.
        self._host = None if self.whole else sharing_copy(model)
        for path, region in () if self._host is None else self.regions.items():
            stand_in = self._host.get_submodule(path)  # type: ignore[union-attr]
            stand_in._forward_pre_hooks.clear()  # the captured graph has their effects
            stand_in.forward = lambda *args, _region=region, **kwargs: _run(
                _region, args, kwargs, *_current.get()
            )

    @staticmethod
    def of(model: nn.Module, bounds: Bounds) -> "Network":
        modules = dict(model.named_modules(remove_duplicate=False))
        if missing := [path for path in bounds.regions if path not in modules]:
            raise BoundsError(f"These bounds belong to another model: it had a module {missing[0]!r}.")
        regions = {p: Region(modules[p], p, bounds.selection, r.sites) for p, r in bounds.regions.items()}
        return Network(model, regions)

    def analyses(self) -> list[Analysis]:
        """The capture that each region last used."""
        return [region.latest for region in self.regions.values() if region.latest]

    def is_current(self) -> bool:
        """False once a submodule has been replaced."""
        return self._children == list(map(dict.get, self._tables, self._names))

    def call(self, args: Sequence[Any], kwargs: dict[str, Any], batch: int, handler: Handler) -> Any:
        if self.whole is not None:
            return _run(self.whole, args, kwargs, handler, batch)
        # The model's own code may write to its inputs, which are the user's, and which a retry needs again.
        args, kwargs = trees.map_tensors(Tensor.clone, (args, kwargs))
        token = _current.set((handler, batch))
        try:
            return self._host(*args, **kwargs)  # type: ignore[misc]
        finally:
            _current.reset(token)


def _run(region: Region, args: Sequence[Any], kwargs: dict[str, Any], handler: Handler, batch: int) -> Any:
    tensors, structure = trees.flatten((tuple(args), kwargs))
    fit = fit_or_explain(region, structure, tensors, batch)
    captured, results = fit.analysis.captured, handler(region, fit, tensors)
    for index, written in zip(reversed(captured.overwritten), reversed(results), strict=False):
        tensors[index].copy_(written)
    return trees.unflatten(results, captured.output)


def fit_or_explain(region: Region, structure: trees.Structure, tensors: list[Tensor], batch: int) -> Fit:
    try:
        return region.fit(structure, tensors, batch)
    except CaptureError as error:
        inputs = ", ".join(f"{x.dtype} {list(x.shape)} on {x.device}" for x in tensors[:4])
        raise CaptureError(
            f"Cannot protect {region.path or 'the model'} for this call ({inputs}): {error}. "
            "Check that the unprotected model takes these inputs."
        ) from error


def discover(
    model: nn.Module, selection: Selection, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Network, dict[str, str], dict[str, tuple[Any, Any]]]:
    """Find the regions from one call. Also returns why other modules are none, and each region's call."""
    batch = samples.count(model, args, kwargs)
    calls: dict[str, tuple[Any, Any]] = {"": (tuple(args), kwargs)}
    regions: dict[str, Region] = {}
    uncaptured: dict[str, str] = {}
    seen: set[nn.Module] = set()

    def visit(path: str, module: nn.Module) -> None:
        if path in calls:
            region = Region(module, path, selection)
            tensors, structure = trees.flatten(calls[path])
            try:
                analysis = region.fit(structure, tensors, batch).analysis
            except CaptureError as error:
                uncaptured[path] = str(error)
            else:
                if analysis.sites or analysis.layers or analysis.survey.matched:
                    regions[path] = region
                return
        elif next(module.parameters(recurse=False), None) is not None:
            uncaptured[path] = "it was not called on the first calibration batch"
        if not path:
            calls.update(_first_calls(model, args, kwargs))
        for name, child in module.named_children():
            if child not in seen:
                seen.add(child)
                visit(join(path, name), child)

    visit("", model)
    return (
        Network(model, regions),
        uncaptured,
        {path: call for path, call in calls.items() if path in regions},
    )


def _first_calls(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Stand-ins for each submodule's first arguments. Bad inputs raise the model's own error here."""
    calls: dict[str, tuple[Any, Any]] = {}

    def recorder(path: str) -> Callable[..., None]:
        def record(module: nn.Module, args: Any, kwargs: Any) -> None:
            if path not in calls:
                calls[path] = trees.map_tensors(lambda x: x.new_empty(()).expand(x.shape), (args, kwargs))

        return record

    probe = sharing_copy(model)
    for path, module in probe.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise RangetritonError(
                f"{path!r} is TorchScript, which cannot be captured. Use the nn.Module it was made from."
            )
        if path:
            module.register_forward_pre_hook(recorder(path), with_kwargs=True, prepend=True)
    args, kwargs = trees.map_tensors(Tensor.clone, (args, kwargs))
    with torch.no_grad():
        probe(*args, **kwargs)
    return calls
