"""Times a model in llama.cpp with the plug-in and without it. Each side is a process, and they take turns.

.ci/llama builds all that it needs.
"""

import argparse
import json
import math
import os
import random
import re
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

from chart import lead

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = ROOT / "build-ggml/llama-cpp-side"
PLUGIN = ROOT / "build-ggml/libattnkit_ggml.so"

OURS = "attnkit"
REFERENCE = "ggml, -fa on"
FLASH_ATTENTION = {REFERENCE: "on", "ggml, -fa off": "off", OURS: "auto"}  # each side's -fa
PROMPT_TOKENS = 512
GENERATED_TOKENS = 128
TOKENS_IN_A_TURN = 8
PAUSE_SECONDS = 0.03  # lets the last side's idle threads stop spinning
TOLERANCE = 0.1  # of the logits' relative error, most of which comes from ggml's rounding of activations


class Turn(NamedTuple):
    kept_tokens: int  # of those in the cache
    calls: int
    tokens: int  # of each call


class Side:
    def __init__(self, name: str, depth: int, args: argparse.Namespace) -> None:
        self.name = name
        environment = {key: value for key, value in os.environ.items() if key != "GGML_BACKEND_PATH"}
        if name == OURS:
            environment |= {"GGML_BACKEND_PATH": str(PLUGIN), "ATTNKIT_GGML_STATISTICS": "1"}
        layout = "transposed" if FLASH_ATTENTION[name] == "off" else "plain"  # of V
        state_file = ROOT / f"build-llama/{args.model.stem}-{depth}-{layout}.state"
        command = [PROGRAM, args.model, str(args.threads), FLASH_ATTENTION[name], str(depth), state_file]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
        self.take(Turn(depth, 1, 2))  # waits for its cache, and warms it up

    def take(self, turn: Turn) -> tuple[list[float], list[float]]:
        """Each call's seconds for a token, and some logits."""
        assert self._process.stdin and self._process.stdout
        time.sleep(PAUSE_SECONDS)
        print(*turn, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit(f"{self.name} failed:\n{self._process.communicate()[1]}")
        numbers = [float(word) for word in answer.split()]
        return [seconds / turn.tokens for seconds in numbers[: turn.calls]], numbers[turn.calls :]

    def close(self) -> None:
        _, log = self._process.communicate()
        if self.name == OURS and not re.search(r"FLASH_ATTN_EXT: served [1-9]", log):
            raise SystemExit(f"The plug-in served no attention:\n{log}")


def turns_of(phase: str, depth: int, prompts: int) -> list[Turn]:
    if phase == "prompt":
        return [Turn(depth, 1, PROMPT_TOKENS)] * prompts
    return [Turn(depth + done, TOKENS_IN_A_TURN, 1) for done in range(0, GENERATED_TOKENS, TOKENS_IN_A_TURN)]


def measure(phase: str, depth: int, args: argparse.Namespace) -> dict[str, Any]:
    sides = [Side(name, depth, args) for name in FLASH_ATTENTION]
    times: dict[str, list[float]] = {name: [] for name in (OURS, *FLASH_ATTENTION)}
    shuffler = random.Random(0)
    for turn in turns_of(phase, depth, args.prompts):
        logits = {}
        for side in shuffler.sample(sides, len(sides)):
            turn_seconds, logits[side.name] = side.take(turn)
            times[side.name] += turn_seconds
        error = math.dist(logits[OURS], logits[REFERENCE]) / math.hypot(*logits[REFERENCE])
        if not error < TOLERANCE:
            raise SystemExit(f"The logits have a relative error of {error:.2g}; expected under {TOLERANCE}")
    for side in sides:
        side.close()

    seconds = {name: statistics.median(of_side) for name, of_side in times.items()}  # of a token
    speed = {name: 1 / median for name, median in seconds.items()}
    return {"name": f"{phase} at depth {depth}", "unit": "tokens/s", "seconds": seconds, "speed": speed}


def describe(row: dict[str, Any]) -> str:
    speeds = " | ".join(f"{name}: {speed:.0f}" for name, speed in row["speed"].items())
    ratio, _ = lead(row) or (math.nan, None)
    return f"{row['name']:26} {speeds} {row['unit']} (ours {ratio:.3f}x)"


def main() -> None:
    phases = ["prompt", "generation"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=ROOT / "build-llama/model-q8_0.gguf", metavar="GGUF")
    parser.add_argument("--phases", type=str.lower, nargs="+", choices=phases, default=phases)
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 4096], help="tokens already in the cache")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompts", type=int, default=3, help="timed prompts of each side (default 3)")
    parser.add_argument("--save", type=Path, metavar="JSON", help="where to keep this run")
    args = parser.parse_args()
    if args.threads < 1 or args.prompts < 1 or min(args.depths) < 0:
        parser.error("--threads and --prompts must be 1 or more, and --depths 0 or more")
    for path in (PROGRAM, PLUGIN):
        if not path.is_file():
            parser.error(f"{path} is missing; .ci/llama builds it")
    if not args.model.is_file():
        parser.error(f"{args.model} is not a file")

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    rows: list[dict[str, Any]] = []
    run = {"device": f"{cpu[1] if cpu else 'CPU'}, {args.threads} threads", "model": args.model.name, "cases": rows}
    for depth in args.depths:
        for phase in args.phases:
            row = measure(phase, depth, args)
            print(describe(row), flush=True)
            rows.append(row)
            if args.save:
                args.save.write_text(json.dumps(run, indent=1) + "\n")


if __name__ == "__main__":
    main()
