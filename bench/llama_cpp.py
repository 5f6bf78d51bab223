"""Times a model in llama.cpp with the plug-in and without it, by running llama-bench for each side in turn.

The defaults are what .ci/llama builds. That script checks the results, and this one only that the plug-in is at work.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

from chart import lead

ROOT = Path(__file__).resolve().parents[1]
OURS = "attnkit"
FLASH_ATTENTION = {OURS: "auto", "ggml, -fa on": "on", "ggml, -fa off": "off"}  # each side's -fa
PROMPT_TOKENS = 512
GENERATED_TOKENS = 64
REPETITIONS = 2  # in one process, which fills the cache to its depth only once


def run_side(side: str, depth: int, args: argparse.Namespace) -> list[dict[str, Any]]:
    """llama-bench's rows: the prompt's, and then the generation's."""
    environment = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    if side == OURS:
        environment |= {"GGML_BACKEND_PATH": str(args.plugin.resolve()), "ATTNKIT_GGML_STATISTICS": "1"}
    flags = {"-m": args.model, "-t": args.threads, "-fa": FLASH_ATTENTION[side], "-ctk": args.cache, "-d": depth}
    flags |= {"-p": PROMPT_TOKENS, "-n": GENERATED_TOKENS, "-r": REPETITIONS, "-o": "json"}
    if FLASH_ATTENTION[side] != "off":  # only flash attention takes a quantised V
        flags["-ctv"] = args.cache
    command = [args.llama_bench.resolve(), *(str(word) for flag in flags.items() for word in flag)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"llama-bench failed for {side}:\n{done.stderr}")
    if side == OURS and not re.search(r"FLASH_ATTN_EXT: served [1-9]", done.stderr):
        raise SystemExit(f"The plug-in served no attention:\n{done.stderr}")
    return list(json.loads(done.stdout))


def measure(depth: int, args: argparse.Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The rows of one depth, and llama-bench's description of the machine and the model."""
    phases = {"prompt": PROMPT_TOKENS, "generation": GENERATED_TOKENS}
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    shuffler = random.Random(depth)
    for _ in range(args.rounds):
        for side in shuffler.sample(list(FLASH_ATTENTION), len(FLASH_ATTENTION)):
            for phase, result in zip(phases, run_side(side, depth, args), strict=True):
                samples[phase, side] += [nanoseconds / 1e9 for nanoseconds in result["samples_ns"]]

    def row(phase: str) -> dict[str, Any]:
        seconds = {side: statistics.median(samples[phase, side]) for side in FLASH_ATTENTION}
        speed = {side: phases[phase] / time for side, time in seconds.items()}
        return {"name": f"{phase} at depth {depth}", "unit": "tokens/s", "seconds": seconds, "speed": speed}

    return [row(phase) for phase in phases], result


def describe(row: dict[str, Any]) -> str:
    speeds = " | ".join(f"{side} {speed:.0f}" for side, speed in row["speed"].items())
    ratio, _ = lead(row) or (0, None)
    return f"{row['name']:26} {speeds} {row['unit']} | ours {ratio:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bench", type=Path, default=ROOT / "build-llama/build/bin/llama-bench", metavar="PATH")
    parser.add_argument("--plugin", type=Path, default=ROOT / "build-ggml/libattnkit_ggml.so", metavar="PATH")
    parser.add_argument("--model", type=Path, default=ROOT / "build-llama/model-q8_0.gguf", metavar="GGUF")
    parser.add_argument("--cache", type=str.lower, default="f16", help="the type of K and V (default f16)")
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 4096], help="tokens already in the cache")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side (default 3)")
    parser.add_argument("--save", type=Path, metavar="JSON", help="where to keep this run")
    args = parser.parse_args()
    if args.threads < 1 or args.rounds < 1 or min(args.depths) < 0:
        parser.error("--threads and --rounds must be 1 or more, and --depths 0 or more")
    for path in (args.llama_bench, args.plugin, args.model):
        if not path.is_file():
            parser.error(f"{path} is not a file; .ci/llama builds the defaults")

    cases: list[dict[str, Any]] = []
    for depth in args.depths:
        rows, about = measure(depth, args)
        print("\n".join(map(describe, rows)), flush=True)
        cases += rows
        if args.save:
            run = {"device": f"{about['cpu_info']}, {args.threads} threads", "model": about["model_type"]}
            args.save.write_text(json.dumps(run | {"rounds": args.rounds, "cases": cases}, indent=1) + "\n")


if __name__ == "__main__":
    main()
