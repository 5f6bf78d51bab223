"""Ring attention: alone, and on rings of 2 to 4 processes over MPI and gloo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checks import assert_close, exact, random_qkv

import attnkit
from attnkit.torch._group import GroupTransport

RANKS = Path(__file__).with_name("ring_ranks.py")
EXAMPLE = Path(__file__).parents[2] / "examples/train_ring.py"
ON_LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}


def test_a_ring_of_one(device):
    q, k, v = random_qkv(device)
    assert_close(attnkit.ring_attention(q, k, v, attnkit.Ring(), causal=True), exact(q, k, v, is_causal=True))


def test_a_plan_serves_a_compiled_function(device):
    q, k, v = random_qkv(device)
    ring, plan = attnkit.Ring(), attnkit.RingPlan()
    attend = torch.compile(lambda *qkv: attnkit.ring_attention(*qkv, ring, plan=plan), fullgraph=True, backend="eager")
    for _ in range(2):
        assert_close(attend(q, k, v), exact(q, k, v))
    with pytest.raises(attnkit.Error, match="this call and its plan disagree on causal"):
        attnkit.ring_attention(q, k, v, ring, plan=plan, causal=True)


def test_sm_margin(device):
    q, k, v = random_qkv(device)
    assert_close(attnkit.flash_attention(q, k, v, sm_margin=3), exact(q, k, v))
    with pytest.raises(attnkit.Error, match="sm_margin is -1"):
        attnkit.flash_attention(q, k, v, sm_margin=-1)


def test_over_mpi(device):
    flags = "--allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca oob_tcp_if_include lo"
    flags += " --mca mpi_yield_when_idle 1 -np 4"
    program = [sys.executable, "-m", "mpi4py", RANKS, "mpi", device]
    done = subprocess.run(["mpirun", *flags.split(), *program], capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr.decode()


def test_mpi4py_on_another_mpi():
    """This mpi4py has initialised an MPI, but not the one that attnkit is linked with."""
    program = """
import sys, types, numpy, attnkit
sys.modules["mpi4py.MPI"] = types.SimpleNamespace(Is_initialized=lambda: True, get_vendor=lambda: ("MPICH", (4, 2)))
ring = attnkit.Ring(types.SimpleNamespace(py2f=lambda: 0, Get_rank=lambda: 0, Get_size=lambda: 1))
attnkit.ring_attention(*numpy.ones((3, 1, 1, 1, 8), "float32"), ring)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert "mpi4py runs on MPICH 4.2, which is another MPI library than attnkit" in done.stderr.splitlines()[-1]


def test_over_gloo(device, tmp_path):
    commands = [[sys.executable, RANKS, "gloo", device, str(rank), tmp_path / "store"] for rank in range(4)]
    processes = [subprocess.Popen(command, env=ON_LOOPBACK) for command in commands]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0] * 4
    finally:
        for process in processes:
            process.kill()


def test_the_example_follows_one_process():
    flags = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), EXAMPLE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env=ON_LOOPBACK)
    assert done.returncode == 0, done.stderr
    lines = re.findall(r"loss (\S+) on 2 ranks, and (\S+) on one", done.stdout)
    in_ring, alone = ([float(x) for x in column] for column in zip(*lines, strict=True))
    assert in_ring == pytest.approx(alone, abs=1e-3)
    assert sum(in_ring[-5:]) < 0.75 * sum(in_ring[:5])


def test_the_example_leaves_no_thread_of_gloo():
    """One that outlives the program may abort its exit."""
    program = """
import pathlib, runpy, sys
runpy.run_path(sys.argv.pop(1), run_name="__main__")
print(*(name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))
"""
    alone = ON_LOOPBACK | {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    command = [sys.executable, "-c", program, EXAMPLE, "--steps", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env=alone)
    assert done.returncode == 0, done.stderr
    assert "step 0" in done.stdout
    assert "gloo" not in done.stdout


def test_an_nccl_group_carries_messages(gpu, tmp_path):
    """NCCL refuses two ranks on one GPU, so one rank sends to itself."""
    dist = torch.distributed
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        for device in ("cuda:0", "cpu"):
            owner = GroupTransport(dist.group.WORLD, device)
            transport = owner.pointer.contents
            own, gathered = torch.arange(2, 10), torch.zeros(8, dtype=torch.int64)
            assert transport.gather(None, own.data_ptr(), gathered.data_ptr(), own.nbytes) is None
            assert gathered.equal(own)

            sent = torch.randn(1 << 18, device=device)
            received = torch.zeros_like(sent)
            assert transport.start(None, sent.data_ptr(), sent.nbytes, received.data_ptr(), sent.nbytes, None) is None
            assert transport.finish(None, None) is None
            assert received.equal(sent)
    finally:
        dist.destroy_process_group()
