"""attnkit-bench's flags, JSON and messages; the comparison with peers; and the docs' tables of its results."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import attention
import measure
import peers
import publish
import ssd
import tables
import timing
from attnkit._library import library_path
from reference import WrongResult

ROOT = Path(__file__).parents[2]


def bench(*flags):
    program = Path(library_path()).with_name("attnkit-bench")
    return subprocess.run([program, "--backend", "CPU", *flags], capture_output=True, text=True, timeout=120)


def test_one_shape_as_json():
    done = bench("--seq", "100", "--heads", "2", "--type", "BF16", "--window", "10", "--seconds", "0.01", "--json")
    (case,) = json.loads(done.stdout)["cases"]
    assert (done.returncode, case["correct"], case["type"]) == (0, True, "bf16")
    assert case["flops"] == (55 + 90 * 10) * 2 * 4 * 128
    assert case["tflop_per_s"] == pytest.approx(case["flops"] / case["median_ms"] / 1e9, rel=1e-3)
    assert "checking" in done.stderr


@pytest.mark.parametrize("flag", ["--backward", "--reproducible"])
def test_either_flag_times_the_backward_pass(flag):
    done = bench("--seq", "100", "--heads", "2", "--seconds", "0.01", "--json", flag)
    (case,) = json.loads(done.stdout)["cases"]
    assert (case["correct"], case["backward"], case["reproducible"]) == (True, True, flag == "--reproducible")
    assert case["flops"] == 100 * 100 * 2 * 10 * 128


def test_a_case_that_is_overridden_gets_a_warning():
    done = bench("--list-cases", "--case", "ssd*", "--case", "blocks*")
    assert (done.returncode, done.stdout) == (0, bench("--list-cases", "--case", "blocks*").stdout)
    assert "only the last --case counts" in done.stderr


def test_backends_are_listed_with_reasons():
    backends = {row["name"]: row for row in json.loads(bench("--list-backends", "--json").stdout)}
    assert backends["cpu"]["available"]
    assert all(row["detail"] for row in backends.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seq 4k", '--seq is "4k"'),
        ("--seq 0", '--seq is "0"'),
        ("--type int8", '--type is "int8"'),
        ("--JSON", "--JSON"),
        ("--heads 7 --kv-heads 2", "q has 7 heads"),
        ("--head-size 999", "head size 999"),
        ("--seq 2000000000", "GB of host memory"),
        ("--case nothing", "matches nothing"),
    ],
)
def test_bad_flags_name_the_cause(flags, message):
    done = bench(*flags.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


# ---- The comparison ----

PAGED = {"kv_length": 300, "kv_lengths": [300, 120, 201], "page_size": 16}
VARIANTS = {
    "dense": {},
    "packed": {"packed": True, "q_lengths": [100, 7, 50], "kv_lengths": [100, 7, 50]},
    "paged": PAGED | {"packed": True, "q_lengths": [1, 1, 100]},
    "mla": PAGED | {"kv_heads": 1, "value_size": 16, "v_in_k": True},
    "bias by head": {"causal": False, "bias": "head"},
    "bias by key": {"causal": False, "bias": "key"},
    "dropout": {"dropout": 0.1},
    "backward": {"backward": True},
    "backward with a bias": {"backward": True, "causal": False, "bias": "head"},
    "backward with dropout": {"backward": True, "dropout": 0.1},
}


def small_case(**changes):
    shape = "--batch 3 --seq 100 --heads 4 --kv-heads 2 --head-size 32 --causal"
    (case,) = json.loads(bench(*shape.split(), "--list-cases", "--json").stdout)["cases"]
    return case | changes


def mistaken(change_case=lambda case: case, change_inputs=lambda inputs: inputs):
    """A library that gives attnkit another case or other inputs."""

    def library(case, device):
        run = peers.LIBRARIES["cpu"]["attnkit"](change_case(case), device)
        return lambda inputs: run(change_inputs(inputs))

    return library


@pytest.mark.parametrize("variant", VARIANTS)
def test_attnkit_and_pytorch_pass_the_check(variant, device):
    case = small_case(**VARIANTS[variant])
    entries = attention.entries(case, device)
    contender = entries["attnkit"]()
    assert (contender.less is not None) == case["backward"]
    assert all(timer() > 0 for timer in timing.timers_of(contender, device))
    if device == "cpu":
        assert (entries["PyTorch"]() is None) == bool(case["packed"] or case["page_size"])


@pytest.mark.parametrize(
    ("variant", "library", "wrong"),
    [
        ("dense", mistaken(change_case=lambda case: replace(case, causal=False)), "out"),
        ("paged", mistaken(change_inputs=lambda x: replace(x, kv_lengths=x.kv_lengths - 1)), "out"),
        ("bias by key", mistaken(change_inputs=lambda x: replace(x, bias=None)), "out"),
        ("dropout", mistaken(change_case=lambda case: replace(case, dropout=0)), "out"),
        ("dropout", mistaken(change_case=lambda case: replace(case, dropout=0.5)), "out"),
        ("backward", mistaken(change_inputs=lambda x: replace(x, k=2 * x.k - x.k.detach())), "dk"),
    ],
)
def test_a_mistake_fails_the_check(variant, library, wrong, monkeypatch):
    monkeypatch.setitem(peers.LIBRARIES["cpu"], "peer", library)
    with pytest.raises(WrongResult, match=f"^{wrong} has"):
        attention.entries(small_case(**VARIANTS[variant]), "cpu")["peer"]()


@pytest.mark.parametrize("cache_type", ["q8_0", "q4_0"])
def test_a_quantised_cache_passes_the_check(cache_type):
    entries = attention.entries(small_case(cache_type=cache_type, compute_type="int8"), "cpu")
    assert entries["attnkit"]()
    assert entries["PyTorch"]() is None


def test_peers_that_are_absent_wrong_or_failing_are_reported(monkeypatch):
    monkeypatch.delitem(peers.LIBRARIES["cpu"], "ggml")  # it may be present or not
    monkeypatch.setitem(peers.LIBRARIES["cpu"], "A", lambda case, device: __import__("no_such_peer"))
    monkeypatch.setitem(peers.LIBRARIES["cpu"], "B", lambda case, device: lambda inputs: inputs.q)
    monkeypatch.setitem(peers.LIBRARIES["cpu"], "C", lambda case, device: lambda inputs: 1 / 0)
    row = measure.measure_case(small_case(), measure.Settings("cpu", torch.get_num_threads(), rounds=1), {})
    assert list(row["seconds"]) == ["attnkit", "PyTorch"]
    verdicts = {name: reason.partition(":")[0] for name, reason in row["left_out"].items()}
    assert verdicts == {"A": "absent", "B": "wrong", "C": "failed"}


def test_a_peer_that_ends_the_process_is_left_out(tmp_path):
    program = tmp_path / "with_crashing_peer.py"
    program.write_text(
        "import os, compare, peers\n"
        "del peers.LIBRARIES['cpu']['ggml']\n"
        "peers.LIBRARIES['cpu']['crasher'] = lambda case, device: os._exit(1)\n"
        "if __name__ == '__main__': compare.main()\n"
    )
    saved = tmp_path / "run.json"
    flags = ["--backend", "cpu", "--threads", "1", "--rounds", "1", "--seq", "64", "--save", saved]
    subprocess.run([sys.executable, program, *flags], check=True, timeout=300)
    (row,) = json.loads(saved.read_text())["cases"]
    assert list(row["speed"]) == ["attnkit", "PyTorch"]
    assert row["left_out"]["crasher"].startswith("failed")


def test_a_run_saved_by_the_first_release_loads_whole(tmp_path):
    row = {"name": "ssd-step", "unit": "GB/s", "seconds": {"attnkit": 2, "copy": 3}, "speed": {"attnkit": 6, "copy": 4}}
    run = {"device": "A CPU, 2 threads", "torch": "2.11.0", "cases": [row]}
    old, saved, drawn = (tmp_path / name for name in ("old.json", "saved.json", "chart.svg"))
    old.write_text(json.dumps(run))
    flags = ["--load", old, "--save", saved, "--chart", drawn]
    subprocess.run([sys.executable, ROOT / "bench/compare.py", *flags], check=True, timeout=300)
    assert json.loads(saved.read_text()) == run
    assert "1.50 of copy" in drawn.read_text()


def test_the_median_of_the_forward_pass_is_subtracted():
    both_passes = iter([7, 100, 5]).__next__
    forward_pass = iter([1, 2, 50]).__next__
    assert timing.median_seconds({"ours": [both_passes, forward_pass]}, rounds=3) == {"ours": 5}


def test_the_step_is_compared_with_scaling_in_place():
    (case,) = json.loads(bench("--case", "ssd-step", "--list-cases", "--json").stdout)["cases"]
    entries = ssd.entries(case | {"batch": 2, "heads": 8}, "cpu")
    assert list(entries) == ["attnkit", "scaling", "ggml"]
    entries["attnkit"]()
    scale = entries["scaling"]().call
    before = scale().clone()
    assert scale().equal(before * ssd.STATE_SCALE)


# ---- The docs' tables ----


def test_the_tables_agree_with_the_raw_results():
    expected = tables.all_tables(tables.Results(ROOT / "bench/results"))
    pages = [(ROOT / page).read_text() for page in publish.PAGES]
    assert sorted(name for page in pages for name in publish.MARKED_TABLE.findall(page)) == sorted(expected)
    assert pages == [publish.with_tables(page, expected) for page in pages], "run bench/publish.py"


def test_a_table_names_weak_and_missing_figures(tmp_path):
    seconds = {"attnkit": 20e-6, "cuDNN": 10e-6, "FA2": 40e-6}
    row = {"name": "decode-1k", "seconds": seconds, "left_out": {"FA3": "absent: why"}, "case": small_case()}
    run = {"device": "A GPU", "torch": "2", "commit": "abc", "cases": [row]}
    (tmp_path / "gpu-serving.json").write_text(json.dumps(run))
    page = "<!-- table: gpu-decode -->\nstale\n<!-- end -->\nkept\n<!-- table: gpu-summary -->\n<!-- end -->\n"

    lines = publish.with_tables(page, tables.all_tables(tables.Results(tmp_path))).splitlines()
    assert "| Case | Shape | attnkit, µs | cuDNN | FA2 | FA3 | Ratio |" in lines
    assert "| `decode-1k` | B3 S100 H4/2 D32, causal | 20.0 | **10.0** | 40.0 | absent | 0.50 |" in lines
    assert "| `decode-32k` | not measured | | | | | |" in lines
    assert "| decode | 0.50, **behind** | cuDNN |" in lines
    assert "kept" in lines
    assert "stale" not in lines
