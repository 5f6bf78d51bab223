"""Times attnkit beside whichever peers are installed, in one process, and draws the result.

Other flags (--case, or a shape) go to attnkit-bench, which lists the cases.
"""

import argparse
import functools
import itertools
import json
import math
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import backward
import chart
import ssd
from cases import Case, Inputs, is_correct, list_cases, random_inputs
from peers import Runner, ours, peers

Timer = Callable[[], float]

ROTATED_BYTES = 2**30
EVICTED_BYTES = 2**28
CPU_PAUSE = 0.03  # lets the other side's idle threads stop spinning


def cpu_timer(run: Callable[[], Any]) -> Timer:
    def once() -> float:
        time.sleep(CPU_PAUSE)
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return once


def as_graph(run: Callable[[], Any]) -> Callable[[], Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def gpu_timer(run: Callable[[], Any], sweep: torch.Tensor) -> Timer:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def once() -> float:
        sweep.sum()  # a read evicts L2 without leaving dirty lines for the timed call to write back
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return once


def checked_runners(case: Case, inputs: Inputs, device: str) -> dict[str, Runner]:
    runners = {"attnkit": ours(case, device)}
    if not is_correct(case, inputs, runners["attnkit"](inputs)):
        raise SystemExit(f"{case.name}: attnkit's result is wrong")
    for name, run in peers(case, device).items():
        try:
            if not is_correct(case, inputs, run(inputs)):
                raise RuntimeError("its result is wrong")
            runners[name] = run
        except RuntimeError as error:
            print(f"{case.name}: {name} is left out: {str(error).splitlines()[0]}", file=sys.stderr)
    return runners


def attention_contenders(row: dict[str, Any], device: str) -> ssd.Contenders:
    case = Case.of(row)
    if not case.comparable:
        return {}
    inputs = random_inputs(case, device)
    if case.backward:
        return backward.contenders(case, inputs, checked_runners(case, inputs, device))
    copies = min(math.ceil(ROTATED_BYTES / row["bytes"]), 256) if case.memory_bound and device == "cpu" else 1
    others = [Inputs(inputs.q, inputs.k.clone(), inputs.v.clone(), inputs.starts) for _ in range(copies - 1)]
    rotation = itertools.cycle([inputs, *others])

    def on_next(run: Runner) -> torch.Tensor:
        return run(next(rotation))

    return {name: functools.partial(on_next, run) for name, run in checked_runners(case, inputs, device).items()}


def measure(case: dict[str, Any], contenders: ssd.Contenders, device: str, rounds: int) -> dict[str, Any]:
    if device == "cpu":
        timers = {name: cpu_timer(run) for name, run in contenders.items()}
    else:
        sweep = torch.ones(EVICTED_BYTES // 4, device=device)
        timers = {
            name: gpu_timer(run if case.get("backward") else as_graph(run), sweep) for name, run in contenders.items()
        }

    times: dict[str, list[float]] = {name: [] for name in timers}
    orders = itertools.cycle(itertools.permutations(timers))  # a call inherits its clock from the one before
    for order in itertools.islice(orders, rounds):
        for name in order:
            times[name].append(timers[name]())
    # A shared CPU's medians wander with its neighbours, so there the best time counts.
    seconds = {name: (min if device == "cpu" else statistics.median)(all_times) for name, all_times in times.items()}
    unit, work = (
        ("GB/s", case["bytes"] / 1e9)
        if case["memory_bound"]
        else ("GFLOP/s", case["flops"] / 1e9)
        if device == "cpu"
        else ("TFLOP/s", case["flops"] / 1e12)
    )
    return {
        "name": case["name"],
        "unit": unit,
        "seconds": seconds,
        "speed": {name: work / s for name, s in seconds.items()},
    }


def describe(row: dict[str, Any]) -> str:
    own = row["seconds"]["attnkit"]
    cells = [
        f"{name} {seconds * 1e3:.4g} ms, {row['speed'][name]:.0f}"
        + (f" {row['unit']}" if name == "attnkit" else f" (ours {seconds / own:.3f}x)")
        for name, seconds in row["seconds"].items()
    ]
    return f"{row['name']:20}" + " | ".join(cells)


def device_name(device: str) -> str:
    if device != "cpu":
        return str(torch.cuda.get_device_name())
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else 'CPU'}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--backend", type=str.lower, choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="CPU threads, for every side")
    parser.add_argument("--rounds", type=int, help="timed calls of each side (default 12 on the CPU, 96 on a GPU)")
    parser.add_argument("--save", type=Path, metavar="JSON", help="where to keep this run")
    parser.add_argument("--chart", type=Path, metavar="IMAGE", help="where to draw it")
    parser.add_argument(
        "--load", type=Path, nargs="+", metavar="JSON", help="saved runs to draw, in place of a new one"
    )
    args, bench_flags = parser.parse_known_args()
    if args.threads < 1 or (args.rounds is not None and args.rounds < 1):
        parser.error("--threads and --rounds must be 1 or more")
    torch.set_num_threads(args.threads)

    if args.load:
        runs = [json.loads(path.read_text()) for path in args.load]
    else:
        runs = [{"device": device_name(args.backend), "torch": torch.__version__, "cases": []}]
        print(f"{runs[0]['device']}, PyTorch {torch.__version__}")
        for case in list_cases(args.backend, bench_flags):
            contenders = (attention_contenders if case["operation"] == "attention" else ssd.contenders)(
                case, args.backend
            )
            if not contenders:
                print(f"{case['name']:20}has no peer here; attnkit-bench times it")
                continue
            runs[0]["cases"].append(
                measure(case, contenders, args.backend, args.rounds or (12 if args.backend == "cpu" else 96))
            )
            print(describe(runs[0]["cases"][-1]), flush=True)
    if args.save:
        args.save.write_text(json.dumps(runs[0], indent=1) + "\n")
    if args.chart:
        chart.draw(runs, args.chart)


if __name__ == "__main__":
    main()
