"""Run the microbenchmarks and rewrite this device's tables in docs/kernel-benchmarks.md."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from bench.kernel_cases import BATCH
from bench.timing import DEVICE, DOCS, hardware, markdown_table, rewrite_section

Medians = dict[str, float]  # seconds, by candidate
_HEADINGS = {"copy": "Copy", "eager": "Eager", "compiled": "`torch.compile`", "without": "No injector"}
# Otherwise glibc hands large blocks back to the system now and then, and page faults swamp a CPU's timings.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class Ratio(NamedTuple):
    heading: str
    percent: Callable[[Medians], float]


class Table(NamedTuple):
    title: str
    parameters: tuple[str, ...]
    baselines: tuple[str, ...]
    ratio: Ratio
    target: tuple[str, Callable[[Medians], bool]] | None = None  # on a GPU


_BANDWIDTH = Ratio("Of copy bandwidth", lambda t: 100 * t["copy"] / t["ours"])
_OVERHEAD = Ratio("Added", lambda t: 100 * (t["ours"] / t["without"] - 1))
_PYTORCH = ("copy", "eager", "compiled")
_TABLES = {
    "rules": Table(
        "Rules",
        ("rule", "dtype", "layout"),
        _PYTORCH,
        _BANDWIDTH,
        ("≥ 90%", lambda t: _BANDWIDTH.percent(t) >= 90),
    ),
    "chains": Table("Fused chains", ("chain", "dtype"), _PYTORCH, _BANDWIDTH),
    "injector": Table(
        "Injector",
        ("chain", "dtype", "flips"),
        ("without",),
        _OVERHEAD,
        ("≤ 2%", lambda t: _OVERHEAD.percent(t) <= 2),
    ),
    "scrub": Table(
        "Scrubbing ResNet-50",
        ("step", "dtype"),
        ("copy",),
        _BANDWIDTH,
        ("< 200 µs", lambda t: t["ours"] < 2e-4),
    ),
}


def _microseconds(seconds: float | None) -> str:
    return "–" if seconds is None else f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"


def _render(table: Table, results: list[dict[str, Any]]) -> str:
    target = table.target if DEVICE.type == "cuda" else None
    header = [*map(str.capitalize, table.parameters), "Ours", "Quartiles"]
    header += [*(_HEADINGS[name] for name in table.baselines), table.ratio.heading]
    rows = []
    for result in results:
        stats = result["stats"]
        medians = {"ours": stats["median"], **result["extra_info"]}
        row = [result["params"][name] for name in table.parameters]
        row += [_microseconds(stats["median"]), f"{_microseconds(stats['q1'])}–{_microseconds(stats['q3'])}"]
        row += [*(_microseconds(medians.get(name)) for name in table.baselines)]
        row += [f"{table.ratio.percent(medians):.1f}%"]
        rows.append([*row, "met" if target[1](medians) else "**missed**"] if target else row)
    return f"### {table.title}\n\n" + markdown_table([*header, target[0]] if target else header, rows)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "results.json"
        benchmarks = Path(__file__).with_name("test_kernels.py")
        options = ["-q", "--benchmark-quiet", f"--benchmark-json={output}"]
        command = [sys.executable, "-m", "pytest", benchmarks, *options]
        if status := subprocess.call(command, env=os.environ | _KEEP_FREED_MEMORY):
            return status
        results = json.loads(output.read_text(encoding="utf-8"))["benchmarks"]
    tables = [_render(table, [r for r in results if r["group"] == group]) for group, table in _TABLES.items()]
    text = "\n\n".join([f"{hardware()}. Batch {BATCH}. Microseconds per call.", *tables])
    rewrite_section(DOCS / "kernel-benchmarks.md", DEVICE.type, text)
    print(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
