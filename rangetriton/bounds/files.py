"""Bounds on disk: our versioned JSON, and PyTorchALFI's text."""

import json
import os
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rangetriton.bounds.fingerprint import PROJECTIONS
from rangetriton.bounds.observations import Observed, Peak
from rangetriton.bounds.table import Bounds, Region, Selection, SiteBounds
from rangetriton.errors import BoundsError

FORMAT = "rangetriton-bounds"
VERSION = 1
MAX_BYTES = 64 * 2**20
MAX_SITES = 20_000
_LARGEST = torch.finfo(torch.float32).max


def save(bounds: Bounds, path: str | os.PathLike[str]) -> None:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "margin": bounds.margin,
        "samples": bounds.samples,
        "selection": bounds.selection._asdict(),
        "sites": [_site_record(name, entry) for name, entry in bounds.entries.items()],
        "regions": {name: region._asdict() for name, region in bounds.regions.items()},
        "uncaptured": bounds.uncaptured,
        "weights": bounds.weights,
    }
    # Through a second file, so that an interrupted write leaves the old bounds whole.
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        raise BoundsError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if draft.exists():
            draft.unlink()


def _site_record(name: str, entry: SiteBounds) -> dict[str, Any]:
    def written(values: Tensor) -> Any:
        return values.squeeze(0).tolist()

    record = {"name": name, "low": written(entry.limits[0]), "high": written(entry.limits[1])}
    for key, sign, peak in zip(("maximum", "minimum"), (1, -1), entry.observed or (), strict=False):
        record[key] = written(sign * peak.value)
        record[f"{key}_sample"] = written(peak.sample)
        record[f"{key}_runner_up"] = written(sign * peak.runner_up)
    return record


def load(path: str | os.PathLike[str]) -> Bounds:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise BoundsError(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB")
        text = content.decode("utf-8-sig")
        return _from_json(json.loads(text)) if text.lstrip().startswith(("{", "[")) else _from_lines(text)
    except OSError as error:
        reason = str(error.strerror)
    except UnicodeDecodeError:
        reason = "it is not UTF-8 text; save it as UTF-8"
    except (ValueError, RecursionError) as error:
        reason = str(error)
    raise BoundsError(f"Cannot read bounds from {path}: {reason}.")


def _from_lines(text: str) -> Bounds:
    entries: dict[str, SiteBounds] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        try:
            low, high = map(float, line.split(",") if "," in line else line.split())
        except ValueError:
            raise BoundsError(f'line {number} is not "low , high": {line[:60]!r}') from None
        entries[f"line {number}"] = SiteBounds(_limits(low, high, f"line {number}"))
        _check_site_count(len(entries))
    _check_site_count(len(entries))
    return Bounds(entries, selection=Selection("paper"))


def _check_site_count(count: int) -> None:
    if not 0 < count <= MAX_SITES:
        raise BoundsError(
            f"it has more than the limit of {MAX_SITES:,} sites" if count else "it has no sites"
        )


def _from_json(document: Any) -> Bounds:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BoundsError(f'its field "format" is not "{FORMAT}"')
    version = _field(document, "version", int)
    if version != VERSION:
        raise BoundsError(
            f'its field "version" is {version}, and this release reads {VERSION}: upgrade rangetriton'
        )
    margin, samples = _numbers(document.get("margin"), 'field "margin"', 1), _field(document, "samples", int)
    if margin < 1 or not 0 <= samples < 2**53:
        raise BoundsError(
            'its field "margin" is below 1' if margin < 1 else 'its field "samples" is no count'
        )
    records = _field(document, "sites", list)
    _check_site_count(len(records))
    entries: dict[str, SiteBounds] = {}
    for record in records:
        name = _field(record, "name", str)
        if name in entries:
            raise BoundsError(f"site {name!r} is listed twice")
        entries[name] = _site_bounds(record, f"site {name!r}")
    chosen = _field(document, "selection", dict)
    if chosen.get("sites") not in ("default", "paper"):
        raise BoundsError('its field "selection" names neither "default" nor "paper" sites')
    selection = Selection(chosen["sites"], _names(chosen, "include"), _names(chosen, "exclude"))
    regions = {
        path: Region(_names(region, "sites"), region.get("example"))
        for path, region in _field(document, "regions", dict).items()
    }
    if regions and (odd := entries.keys() ^ {name for region in regions.values() for name in region.sites}):
        raise BoundsError(f'site {min(odd)!r} is in only one of the fields "sites" and "regions"')
    reasons = _field(document, "uncaptured", dict)
    uncaptured = {path: _field(reasons, path, str) for path in reasons}
    weights = None
    if document.get("weights") is not None:
        weights = _field(document, "weights", dict)
        for key, figures in weights.items():
            if _numbers(figures, f"the fingerprint of {key!r}", 2 + PROJECTIONS)[0] < 1:
                raise BoundsError(f"the fingerprint of {key!r} counts no elements")
        weights = {key: tuple(figures) for key, figures in weights.items()}
    _warn_of_unused_margin(entries, float(margin))
    return Bounds(entries, float(document["margin"]), samples, selection, regions, uncaptured, weights)


def _warn_of_unused_margin(entries: dict[str, SiteBounds], margin: float) -> None:
    follows = [
        torch.allclose(limits, observed.limits(margin), rtol=1e-3)
        for limits, observed in entries.values()
        if observed and limits.any()
    ]
    if follows and not any(follows):
        warnings.warn(
            f'No site\'s "low" and "high" follow from the file\'s margin of {margin:g}. '
            "They are what applies: to change the margin, use bounds.with_margin().",
            stacklevel=5,
        )


def _site_bounds(record: dict[str, Any], where: str) -> SiteBounds:
    limits = _limits(record.get("low"), record.get("high"), where)
    if "maximum" not in record:
        return SiteBounds(limits)

    def column(key: str) -> Tensor:
        return _numbers(record.get(key), f'field "{key}" of {where}', limits.shape[1])

    upward, downward = (
        Peak(
            sign * column(key).float(),
            column(f"{key}_sample").long(),
            sign * column(f"{key}_runner_up").float(),
        )
        for key, sign in (("maximum", 1), ("minimum", -1))
    )
    if (-downward.value > upward.value).any():
        raise BoundsError(f'{where} has "minimum" above "maximum"')
    return SiteBounds(limits, Observed(upward, downward))


def _limits(low: Any, high: Any, where: str) -> Tensor:
    lows = _numbers(low, f'"low" of {where}')
    highs = _numbers(high, f'"high" of {where}', len(lows))
    if (lows > highs).any():
        raise BoundsError(f'{where} has "low" above "high"')
    return torch.stack([lows, highs]).float()


def _numbers(value: Any, what: str, length: int | None = None) -> Tensor:
    """A number or a list of them, finite in float32."""
    values = value if isinstance(value, list) else [value]
    if not values or not all(type(number) in (int, float) and abs(number) <= _LARGEST for number in values):
        raise BoundsError(f"{what} must be a finite float32 number, not {str(value)[:40]}")
    if length not in (None, len(values)):
        raise BoundsError(f"{what} has {len(values)} numbers, not {length}")
    return torch.tensor([float(number) for number in values], dtype=torch.float64)


def _field(record: Any, key: str, kind: type) -> Any:
    if not isinstance(record, dict) or type(record.get(key)) is not kind:
        raise BoundsError(f'its field "{key}" is missing or not of type {kind.__name__}')
    return record[key]


def _names(record: Any, key: str) -> tuple[str, ...]:
    names = _field(record, key, list)
    if not all(isinstance(name, str) for name in names):
        raise BoundsError(f'its field "{key}" must list names')
    return tuple(names)
