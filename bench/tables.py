"""Writes the docs' tables in Markdown, from the runs in bench/results/."""

import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import suites
from chart import lead

Row = dict[str, Any]  # a case in a run's JSON

NOT_MEASURED = "not measured"
PER_SECOND = {"ms": 1e3, "µs": 1e6}
BIAS_SHAPES = {"head": "[1, H, S, S]", "key": "[B, 1, 1, S]"}


class Results:
    """The recorded runs. A table says so where its run or case is missing."""

    def __init__(self, folder: Path) -> None:
        paths = {name: folder / f"{name}.json" for name in suites.RUNS}
        self.runs = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}

    def row(self, run: str, case: str) -> Row | None:
        rows = self.runs[run]["cases"] if run in self.runs else []
        return next((row for row in rows if row["name"] == case and row.get("correct", True)), None)

    def rows(self, run: str, cases: Iterable[str]) -> list[Row]:
        return [row for case in cases if (row := self.row(run, case))]


# ---- Text ----


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    """A row that is shorter than the header ends in empty cells."""

    def line(cells: list[str]) -> str:
        padded = cells + [""] * (len(header) - len(cells))
        return "|" + "".join(f" {cell} |" if cell else " |" for cell in padded) + "\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(line(row) for row in rows)


def _figure(value: float) -> str:
    """With three significant digits, or all of a larger whole part."""
    if value == 0:
        return "0"
    decimals = 2 - math.floor(math.log10(float(f"{value:.3g}")))
    return f"{value:.{max(decimals, 0)}f}"


def _span(least: object, most: object) -> str:
    return str(least) if least == most else f"{least} to {most}"


def _attention_shape(case: Row) -> str:
    def lengths(side: str) -> str:
        given = case[f"{side}_lengths"] or [case[f"{side}_length"]]
        return _span(min(given), max(given))

    tokens = f"S{lengths('q')}" if lengths("q") == lengths("kv") else f"S{lengths('q')} on {lengths('kv')} keys,"
    sizes = "/".join(dict.fromkeys(str(case[size]) for size in ("head_size", "value_size")))
    options = {
        "causal": "causal",
        "page_size": f"pages of {case['page_size']}",
        "window": f"a causal window of {case['window']}",
        "document": f"documents of {case['document']}",
        "block_size": f"{case['block_percent']}% of the blocks",
        "bias": f"bias {BIAS_SHAPES.get(case['bias'])}",
        "dropout": f"dropout {case['dropout']}",
        "listed_keys": f"lists of {case.get('listed_keys')}",
    }
    shape = f"B{case['batch']} {tokens} H{case['q_heads']}/{case['kv_heads']} D{sizes}"
    return ", ".join([shape, *(text for option, text in options.items() if case.get(option))])


def _shape(case: Row) -> str:
    if case["operation"] == "attention":
        return _attention_shape(case)
    if case["operation"].startswith("delta"):
        return f"B{case['batch']} S{case['length']} H{case['key_heads']}/{case['value_heads']}"
    if case["operation"] == "conv":
        return f"B{case['batch']} S{case['length']} C{case['channels']}"
    return f"B{case['batch']} S{case['length']} H{case['heads']} G{case['groups']}"


# ---- Beside peers ----


def _library_cell(row: Row, library: str, unit: str) -> str:
    if library not in row["seconds"]:
        return str(row["left_out"].get(library, "").partition(":")[0])  # absent, wrong or failed
    seconds = row["seconds"][library]
    text = _figure(seconds * PER_SECOND[unit] if unit in PER_SECOND else row["speed"][library])
    return f"**{text}**" if seconds == min(row["seconds"].values()) else text


def _comparison(results: Results, run: str, cases: list[str], unit: str) -> str:
    """A column for each library that offers any of the cases. The unit is one of time, or else the run's of speed."""
    offered = (name for row in results.rows(run, cases) for name in (*row["seconds"], *row["left_out"]))
    libraries = ["attnkit", *sorted(set(offered) - {"attnkit"}, key=str.lower)]

    def cells(case: str) -> list[str]:
        row = results.row(run, case)
        if not row:
            return [f"`{case}`", NOT_MEASURED]
        ahead = lead(row)
        figures = [_library_cell(row, library, unit) for library in libraries]
        return [f"`{case}`", _shape(row["case"]), *figures, f"{ahead[0]:.2f}" if ahead else ""]

    return _markdown(["Case", "Shape", f"attnkit, {unit}", *libraries[1:], "Ratio"], map(cells, cases))


def _summary(results: Results, subjects: dict[str, tuple[str, list[str]]]) -> str:
    """The range of each subject's ratios, and whether attnkit is behind. A subject is a run and some of its cases."""

    def cells(subject: str) -> list[str]:
        leads = [ahead for row in results.rows(*subjects[subject]) if (ahead := lead(row))]
        if not leads:
            return [subject, NOT_MEASURED]
        ratios = [round(ratio, 2) for ratio, _ in leads]
        text = _span(f"{min(ratios):.2f}", f"{max(ratios):.2f}")
        behind = sum(ratio < 1 for ratio in ratios)
        if behind == len(ratios):
            text += ", **behind**"
        elif behind:
            text += f", **behind** in {behind} of {len(ratios)} cases"
        return [subject, text, ", ".join(sorted({peer for _, peer in leads}, key=str.lower))]

    devices = {results.runs[run]["device"] for run, _ in subjects.values() if run in results.runs}
    return _markdown(
        [" and ".join(sorted(devices)) or NOT_MEASURED, "attnkit's speed over the fastest peer's", "Fastest peers"],
        map(cells, subjects),
    )


def _ggml_summary(results: Results) -> str:
    def cell(case: str) -> str:
        row = results.row("cpu-ggml", case)
        if not row or "ggml" not in row["seconds"]:
            return NOT_MEASURED
        return f"{row['seconds']['ggml'] / row['seconds']['attnkit']:.2f}"

    return _markdown(
        ["", *suites.GGML_CASES], [["attnkit's speed over ggml's", *map(cell, suites.GGML_CASES.values())]]
    )


def _llama_cpp(results: Results) -> str:
    runs = [results.runs[name] for name in suites.LLAMA_CPP_RUNS if name in results.runs]
    if not runs:
        return f"{NOT_MEASURED}\n"
    rows = [row for run in runs for row in run["cases"]]
    sides = list(rows[0]["seconds"])

    def cells(row: Row) -> list[str]:
        ahead = lead(row)
        figures = [_library_cell(row, side, row["unit"]) for side in sides]
        return [row["name"], *figures, f"{ahead[0]:.2f}" if ahead else ""]

    return _markdown([f"{runs[0]['device']}, tokens/s", *sides, "Ratio"], map(cells, rows))


# ---- attnkit alone ----


def _variant(label: str, row: Row | None, unit: str) -> list[str]:
    return (
        [label, f"`{row['name']}`", _figure(row["median_ms"] / 1e3 * PER_SECOND[unit])]
        if row
        else [label, NOT_MEASURED]
    )


def _variants(results: Results, run: str, title: str, cases: dict[str, str], unit: str) -> str:
    rows = [_variant(label, results.row(run, case), unit) for label, case in cases.items()]
    return _markdown([title, "Case", unit], rows)


def _gpu_bandwidths(results: Results, title: str, cases: dict[str, str]) -> str:
    def cells(label: str) -> list[str]:
        row = results.row("gpu-decode", cases[label])
        baseline = results.row("gpu-decode", suites.GPU_BASELINES[cases[label]])
        if not row or not baseline:
            return [label, NOT_MEASURED]
        speed, baseline_speed = (case["bytes"] / case["median_ms"] / 1e6 for case in (row, baseline))
        return [*_variant(label, row, "µs"), _figure(speed), f"{speed / baseline_speed:.2f}"]

    return _markdown([title, "Case", "µs", "GB/s", "Share"], map(cells, cases))


def _gpu_options(results: Results) -> str:
    rows = {label: results.row("gpu-alone", case) for label, case in suites.GPU_OPTIONS.items()}
    rows["No option, on the generic kernel"] = results.row("gpu-generic", "options-none")
    cells = [_variant(label, row, "ms") + ([_figure(row["host_us"])] if row else []) for label, row in rows.items()]
    return _markdown(["Option", "Case", "ms", "Host's time, µs"], cells)


def _two_runs(
    label: list[str], first: Row | None, second: Row | None, cells: Callable[[Row, Row], list[str]]
) -> list[str]:
    return label + (cells(first, second) if first and second else [NOT_MEASURED])


def _beside_baselines(
    results: Results, run: str, cases: dict[str, tuple[str, str]], cells: Callable[[Row, Row], list[str]]
) -> list[list[str]]:
    return [
        _two_runs([label, f"`{case}`"], results.row(run, case), results.row(run, baseline), cells)
        for label, (case, baseline) in cases.items()
    ]


def _cpu_lists(results: Results, run: str) -> str:
    def cells(listed: Row, in_a_row: Row) -> list[str]:
        listed_ms, in_a_row_ms = listed["median_ms"], in_a_row["median_ms"]
        return [_figure(listed_ms * 1e3), _figure(in_a_row_ms * 1e3), f"{listed_ms / in_a_row_ms:.2f}"]

    rows = _beside_baselines(results, run, suites.CPU_LISTS, cells)
    return _markdown(["Cache", "Case", "Listed, µs", "In a row, µs", "Times as long"], rows)


def _gpu_long(results: Results) -> str:
    def cells(whole: Row, part: Row) -> list[str]:
        parts_ms = part["median_ms"] * whole["q_length"] / part["q_length"]
        return [_figure(whole["median_ms"]), _figure(parts_ms), _figure(whole["workspace_bytes"] / 1e6)]

    cases = {label: (case, f"{case}-part") for label, case in suites.GPU_LONG.items()}
    header = ["1,048,576 tokens of", "Case", "ms", "16 calls on a sixteenth, ms", "Workspace, MB"]
    return _markdown(header, _beside_baselines(results, "gpu-long", cases, cells))


def _cpu_shapes(results: Results) -> str:
    def cells(own: Row, plain: Row) -> list[str]:
        rate, plain_rate = (row["flops"] / row["best_ms"] / 1e6 for row in (own, plain))
        return [_figure(own["best_ms"]), _figure(rate), f"{rate / plain_rate:.2f}"]

    rows = _beside_baselines(results, "cpu-shapes", suites.CPU_SHAPES, cells)
    return _markdown(["Call", "Case", "ms", "GFLOP/s", "Share"], rows)


def _by_isa(results: Results, run: str, title: str, cases: dict[str, str], cap: str = "avx2") -> str:
    """Sets a run on the CPU's best ISA beside one that was capped."""
    names = {"avx512": "AVX-512", "avx2": "AVX2"}

    def cells(own: Row, capped: Row) -> list[str]:
        return [_figure(own["median_ms"]), _figure(capped["median_ms"])]

    rows = [
        _two_runs([label, f"`{case}`"], results.row(run, case), results.row(f"{run}-{cap}", case), cells)
        for label, case in cases.items()
    ]
    return _markdown([title, "Case", "Best ISA, ms", f"{names[cap]}, ms"], rows)


def _scaling(results: Results) -> str:
    def cells(one: Row, many: Row) -> list[str]:
        times = [one["median_ms"], many["median_ms"], one["median_ms"] / many["median_ms"]]
        return [*map(_figure, times), f"{one['share_of_limit']:.0%}", f"{many['share_of_limit']:.0%}"]

    threads = f"{suites.MANY_THREADS} threads"
    header = ["Case", "1 thread, ms", f"{threads}, ms", "Gain", "Share of the limit, 1 thread", threads]
    rows = [
        _two_runs([f"`{case}`"], results.row("cpu-one-thread", case), results.row("cpu-many-threads", case), cells)
        for case in suites.SCALING_CASES
    ]
    return _markdown(header, rows)


def _libxsmm(results: Results) -> str:
    def cells(own: Row, libxsmm: Row) -> list[str]:
        ratio = own["median_ms"] / libxsmm["median_ms"]
        return [_figure(own["median_ms"]), _figure(libxsmm["median_ms"]), f"{ratio:.2f}"]

    rows = []
    for target, isa in suites.LIBXSMM_TARGETS.items():
        own = results.row(f"products-{target}-own", "custom")
        libxsmm = results.row(f"products-{target}-libxsmm", "custom")
        rows.append(_two_runs([f"`{isa}`", f"`{target}`"], own, libxsmm, cells))
    return _markdown(
        ["`ATTNKIT_CPU_ISA`", "`LIBXSMM_TARGET`", "Own, ms", "libxsmm, ms", "libxsmm's speed over own"], rows
    )


def _growth(results: Results) -> str:
    def cells(short: Row, long: Row) -> list[str]:
        megabytes = _span(*(_figure(row["workspace_bytes"] / 1e6) for row in (short, long)))
        return [_figure(long["flops"] / short["flops"]), _figure(long["median_ms"] / short["median_ms"]), megabytes]

    devices = [
        ("GPU", "gpu-alone", "gpu-longer", suites.GPU_GROWTH_CASES),
        ("CPU", "cpu-many-threads", "cpu-longer", suites.CPU_GROWTH_CASES),
    ]
    rows = [
        _two_runs([f"{device}, `{case}`"], results.row(ordinary, case), results.row(longer, case), cells)
        for device, ordinary, longer, cases in devices
        for case in cases
    ]
    return _markdown(["Case", "Work grows by", "Time grows by", "Workspace, MB"], rows)


# ---- All of them ----


def _origins(results: Results) -> str:
    """Where the runs beside peers were made. Every other run's file says the same of itself."""

    def cells(name: str) -> list[str]:
        run = results.runs[name]
        versions = [f"{peer} {run[key]}" for peer, key in (("PyTorch", "torch"), ("cuDNN", "cudnn")) if key in run]
        versions.append(run.get("peers"))
        return [f"`{name}`", run["device"], run["commit"], ", ".join(filter(None, versions))]

    names = [name for name in results.runs if suites.RUNS[name].with_peers]
    return _markdown(["Run", "Hardware", "attnkit's commit", "Peers"], map(cells, names))


def all_tables(results: Results) -> dict[str, str]:
    """By the name in a page's marker."""

    def in_run(run: str, subjects: dict[str, list[str]]) -> dict[str, tuple[str, list[str]]]:
        return {subject: (run, cases) for subject, cases in subjects.items()}

    gpu_subjects = in_run("gpu-serving", suites.GPU_SERVING_CASES) | in_run("gpu-peers", suites.GPU_CASES)
    gpu_subjects |= in_run("gpu-models", suites.GPU_MODEL_CASES)
    gpu_subjects |= in_run("gpu-mla", suites.GPU_MLA_CASES)
    gpu_subjects |= in_run("gpu-training", suites.GPU_TRAINING_CASES)

    def on_gpu(unit: str, *subjects: str) -> str:
        run, _ = gpu_subjects[subjects[0]]
        return _comparison(results, run, [case for subject in subjects for case in gpu_subjects[subject][1]], unit)

    cpu_cases = [case for cases in suites.CPU_CASES.values() for case in cases]
    return {
        "origins": _origins(results),
        "gpu-summary": _summary(results, gpu_subjects),
        "gpu-prefill": on_gpu("TFLOP/s", "prefill"),
        "gpu-fp8": on_gpu("TFLOP/s", "fp8"),
        "gpu-models": on_gpu("ms", "other head sizes, and f32", "short sequences"),
        "gpu-options": _gpu_options(results),
        "gpu-decode": on_gpu("µs", "decode"),
        "gpu-caches": _gpu_bandwidths(results, "Cache", suites.GPU_CACHES),
        "gpu-decodes": _gpu_bandwidths(results, "Call", suites.GPU_DECODES),
        "gpu-paged": on_gpu("µs", "paged decode", "paged prefill"),
        "gpu-mla": on_gpu("µs", "MLA decode", "MLA over listed keys", "prefill at head size 512"),
        "gpu-sparse": on_gpu("TFLOP/s", "sparse attention"),
        "gpu-blocks": _variants(results, "gpu-alone", "Blocks kept", suites.BLOCK_SHARES, "ms"),
        "gpu-backward": on_gpu("TFLOP/s", "backward pass"),
        "gpu-bias-dropout": on_gpu("ms", "bias, either pass", "dropout, either pass"),
        "gpu-ssd": _variants(results, "gpu-mamba", "Call", suites.GPU_MAMBA, "ms"),
        "gpu-steps": _comparison(results, "gpu-steps", suites.GPU_STEP_CASES, "ms"),
        "gpu-long": _gpu_long(results),
        "gpu-delta": _variants(results, "gpu-delta", "Call", suites.GPU_DELTA, "ms"),
        "cpu-summary": _summary(results, in_run("cpu-peers", suites.CPU_CASES)),
        "cpu-peers": _comparison(results, "cpu-peers", cpu_cases, "ms"),
        "cpu-ggml": _comparison(results, "cpu-ggml", list(suites.GGML_CASES.values()), "ms"),
        "cpu-delta": _comparison(results, "cpu-delta", suites.CPU_DELTA_CASES, "ms"),
        "ggml-summary": _ggml_summary(results),
        "llama-cpp": _llama_cpp(results),
        "cpu-avx2": _comparison(results, "cpu-peers-avx2", cpu_cases, "ms"),
        "cpu-many-threads": _comparison(results, "cpu-peers-many-threads", suites.MANY_THREAD_CASES, "ms"),
        "cpu-caches": _by_isa(results, "cpu-caches", "Cache", suites.CPU_CACHES),
        "cpu-decodes": _by_isa(results, "cpu-decodes", "Call", suites.CPU_DECODES),
        "cpu-amx-decodes": _by_isa(results, "cpu-amx-decodes", "Call", suites.CPU_AMX_DECODES, "avx512"),
        "cpu-lists": _cpu_lists(results, "cpu-lists"),
        "cpu-lists-xeon": _cpu_lists(results, "cpu-lists-xeon"),
        "cpu-shapes": _cpu_shapes(results),
        "cpu-prompts": _variants(results, "cpu-prompts-and-steps", "`compute_type`", suites.CPU_PROMPTS, "ms"),
        "cpu-steps": _variants(results, "cpu-prompts-and-steps", "Step", suites.CPU_STEPS, "µs"),
        "cpu-blocks": _variants(results, "cpu-alone", "Blocks kept", suites.BLOCK_SHARES, "ms"),
        "cpu-scaling": _scaling(results),
        "libxsmm": _libxsmm(results),
        "growth": _growth(results),
    }
