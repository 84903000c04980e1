"""Two real processes on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch

from test_bench import ARCH, bench, data, options  # noqa: F401 - a fixture
from tiny import assert_same_state

HERE = Path(__file__).parent


def torchrun(*arguments):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=600)
    assert not done.returncode, done.stdout[-500:] + done.stderr[-9000:]
    return done.stdout


@pytest.mark.parametrize("pairs", ["some", pytest.param("all", marks=pytest.mark.slow)])
def test_ddp_and_fsdp_give_the_weights_of_one_process(pairs, tmp_path):
    torchrun(HERE / "on_two_ranks.py", tmp_path, pairs)
    assert len(list(tmp_path.glob("passed-*"))) == 2


@pytest.mark.slow
def test_bench_shares_its_runs_over_the_ranks(data, tmp_path):  # noqa: F811
    flags = ["--arch", ARCH, "--no-pretrained", "--no-forward-transfer", "--method", "ewc", "--seeds", 0, 1]
    printed = torchrun(
        "-m", "densecl_benchmarks", "bench", data / "mine.toml", "--data", data, "--out", tmp_path, *flags
    )
    assert printed.count("Wrote report.html") == 1
    shared = json.loads((tmp_path / "mine/results.json").read_text())["runs"][-1]["checkpoint"]
    alone = bench(str(data / "mine.toml"), options(data, tmp_path / "alone", methods=["ewc"], seeds=[1])).runs[-1]
    found, wanted = map(safetensors.torch.load_file, [tmp_path / shared, tmp_path / "alone" / alone.checkpoint])
    assert_same_state(found, wanted)
