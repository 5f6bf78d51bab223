"""Makes the runs behind the docs' figures, and saves each with its commit and command. publish.py then reads them."""

import argparse
import fnmatch
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

from attnkit._library import library_path
from suites import RUNS, Run

BENCH = Path(__file__).resolve().parent


def _command_line(run: Run) -> str:
    """The run as it would be typed in the repository's root."""
    variables = [f"{name}={value}" for name, value in run.environment.items()]
    program = ["python", f"bench/{run.script}"] if run.with_peers else ["scripts/bench", "--json"]
    return shlex.join([*variables, *program, *run.flags])


def _execute(run: Run, output: IO[str]) -> int:
    """Makes the run, with its JSON going to `output`. Returns the exit status."""
    environment = os.environ | run.environment
    if run.with_peers:
        command = [sys.executable, str(BENCH / run.script), "--save", output.name, *run.flags]
        return subprocess.run(command, env=environment).returncode
    command = [str(Path(library_path()).with_name("attnkit-bench")), "--json", *run.flags]
    return subprocess.run(command, env=environment, stdout=output).returncode


def _one_case_to_a_line(result: dict[str, Any]) -> str:
    fields = [f" {json.dumps(name)}: {json.dumps(value)},\n" for name, value in result.items() if name != "cases"]
    cases = ",\n".join(f"  {json.dumps(case)}" for case in result["cases"])
    return f'{{\n{"".join(fields)} "cases": [\n{cases}\n ]\n}}\n'


def record(run: Run, origin: dict[str, str], path: Path) -> bool:
    """Returns whether every case succeeded. A run that fails or is interrupted keeps the cases that it finished."""
    with tempfile.NamedTemporaryFile("w") as output:
        try:
            return _execute(run, output) == 0
        finally:
            if text := Path(output.name).read_text():
                closing = "" if text.endswith("\n") else "]}"  # attnkit-bench stopped between two cases
                result = origin | {"command": _command_line(run)} | json.loads(text + closing)
                path.write_text(_one_case_to_a_line(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="+", metavar="RUN", help=f"or a pattern such as 'gpu-*': {', '.join(RUNS)}")
    parser.add_argument("--to", type=Path, default=BENCH / "results", metavar="FOLDER", help="default bench/results")
    parser.add_argument("--commit", help="that attnkit was built from (default: the checkout's)")
    parser.add_argument("--peers", help="the versions of those that are not PyTorch's, such as 'FA3 0251105'")
    args = parser.parse_args()
    for pattern in args.patterns:
        if not fnmatch.filter(RUNS, pattern):
            parser.error(f"{pattern} matches no run")

    describe = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = args.commit or subprocess.check_output(describe, cwd=BENCH, text=True).strip()
    args.to.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in (name for pattern in args.patterns for name in fnmatch.filter(RUNS, pattern)):
        print(f"Recording {name}", flush=True)
        origin = {"commit": commit}
        if args.peers and RUNS[name].with_peers:
            origin["peers"] = args.peers
        if not record(RUNS[name], origin, args.to / f"{name}.json"):
            failed.append(name)
    if failed:
        raise SystemExit(f"These runs failed, in whole or in part: {', '.join(failed)}")


if __name__ == "__main__":
    main()
