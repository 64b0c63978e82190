"""Time whole models and rewrite this device's tables and chart in docs/performance.md."""

import argparse
import json
import multiprocessing
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from bench import model_report
from bench.model_cases import CPU_CASES, GPU_CASES, PARTS, Case
from bench.model_timing import ON_GPU, Result, time_first_call, time_layers, time_model
from bench.timing import DEVICE, DOCS, hardware, rewrite_section

_SPAWN = multiprocessing.get_context("spawn")
_RESULTS = Path(__file__).with_name("results") / f"models-{DEVICE.type}.json"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all on a GPU, `models` on a CPU")
    parser.add_argument("--models", nargs="+", help="torchvision names, or module:function")
    parser.add_argument("--batches", nargs="+", type=int)
    parser.add_argument("--pixels", type=int)
    parser.add_argument("--autotune", action="store_true", help="also try torch.compile's max-autotune")
    parser.add_argument("--jobs", type=int, default=1, help="cases that compile, and tune, at the same time")
    parser.add_argument("--no-write", action="store_true", help="only print the tables")
    return parser.parse_args()


def select(
    cases: Sequence[Case], parts: list[str] | None, models: list[str] | None, batches: list[int] | None
) -> list[Case]:
    """The listed cases that match. A model or batch that matches none becomes a case of its own."""
    chosen: list[Case] = []
    for model in models or [None]:
        for batch in batches or [None]:
            of_model = [
                case for case in cases if case.part in (parts or PARTS) and model in (None, case.model)
            ]
            found = [case for case in of_model if batch in (None, case.batch)]
            like = of_model[0] if of_model else cases[0]
            made = [
                like._replace(part=part, model=model or like.model, batch=batch or like.batch)
                for part in parts or [like.part]
            ]
            chosen += found or made
    return list(dict.fromkeys(chosen))


def _alone(function: Callable, *arguments: object) -> object:
    with ProcessPoolExecutor(1, _SPAWN) as process:
        return process.submit(function, *arguments).result()


def _first_calls(case: Case) -> Result:
    with tempfile.TemporaryDirectory() as caches:
        return {state: _alone(time_first_call, case, caches) for state in ("cold", "warm")}


def _outcome(measure: Callable[[], object]) -> object:
    """One case's failure is reported in its place, and does not cost the others."""
    try:
        return measure()
    except Exception as error:
        traceback.print_exc()
        return {"failure": f"{type(error).__name__}: {error}".splitlines()[0].replace("`", "'")}


def measurements(cases: Sequence[Case], jobs: int, autotune: bool) -> Iterator[tuple[Case, object]]:
    """Cases compile in groups. When the whole group is ready, they take turns on the idle device."""
    solitary = {"first-call": _first_calls, "layers": partial(_alone, time_layers)}
    grouped = [case for case in cases if case.part not in solitary]
    for start in range(0, len(grouped), jobs):
        group = grouped[start : start + jobs]
        with _SPAWN.Manager() as manager, ProcessPoolExecutor(len(group), _SPAWN) as processes:
            turns = manager.Barrier(len(group)), manager.Lock()
            futures = [processes.submit(time_model, case, autotune, *turns) for case in group]
            outcomes = [_outcome(future.result) for future in futures]
        yield from zip(group, outcomes, strict=True)
    for case in cases:
        if case.part in solitary:
            yield case, _outcome(partial(solitary[case.part], case))


def _publish(case: Case, result: object) -> None:
    """Add one result to those of earlier runs on the same hardware, so that a run can come in parts."""
    stored = json.loads(_RESULTS.read_text(encoding="utf-8")) if _RESULTS.exists() else {}
    earlier = stored["results"] if stored.get("hardware") == hardware() else []
    results = [*({Case(*fields): found for fields, found in earlier} | {case: result}).items()]
    _RESULTS.parent.mkdir(exist_ok=True)
    _RESULTS.write_text(
        json.dumps({"hardware": hardware(), "results": results}, indent=1) + "\n", encoding="utf-8"
    )
    chart = f"images/speed-{DEVICE.type}.png"
    text = [f"{hardware()}.", model_report.tables(results, DEVICE.type)]
    if model_report.draw_chart(results, hardware(), DOCS / chart):
        text.insert(1, f"![Speed relative to unprotected torch.compile]({chart})")
    rewrite_section(DOCS / "performance.md", DEVICE.type, "\n\n".join(text))


def main() -> int:
    options = _options()
    cases = select(GPU_CASES if ON_GPU else CPU_CASES, options.parts, options.models, options.batches)
    cases = [case._replace(pixels=options.pixels or case.pixels) for case in cases]
    results = []
    for case, result in measurements(cases, options.jobs, options.autotune):
        results.append((case, result))
        print(f"{len(results)}/{len(cases)} {case}", file=sys.stderr)
        if not options.no_write:
            _publish(case, result)
    print(hardware(), model_report.tables(results, DEVICE.type), sep="\n\n")
    return any("failure" in result for _, result in results)


if __name__ == "__main__":
    sys.exit(main())
