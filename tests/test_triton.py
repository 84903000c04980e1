"""The CUDA path: run or interpreted, compiled for real GPUs, and free of host synchronisation."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tiny import consolidated, disturb

triton = pytest.importorskip("triton")

from densecl._kernels import cuda  # noqa: E402


def test_the_kernels_match_their_references():
    # Triton reads the switch when it is imported, so this takes a process of its own.
    interpret = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    checks = Path(__file__).with_name("triton_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", checks]
    result = subprocess.run(command, env=os.environ | interpret, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def compile_for(capability, kernel, pointers, constants):
    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    compiled = triton.compile(source, target=target, options={"num_warps": cuda.WARPS})
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(capability, gradient):
    pointers = {"table": "*i64", "owners": "*i32", "results": "*i64" if gradient else "*fp32", "scale": "*fp32"}
    compile_for(capability, cuda.quadratic_kernel, pointers, {"GRADIENT": gradient, "BLOCK": cuda.BLOCK})
    pointers = dict.fromkeys(["student", "gradient"], "*bf16") | dict.fromkeys(
        ["teacher", "weights", "scale", "sums"], "*fp32"
    )
    constants = {"TEMPERATURE": 2.0, "WEIGHTED": gradient, "GRADIENT": gradient, "HEIGHT": 32, "WIDTH": 128}
    compile_for(capability, cuda.divergence_kernel, pointers, constants)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_penalty_never_waits_for_the_gpu():
    cl = consolidated(["ewc"]).cuda()
    disturb(cl)
    cl.penalty().backward()
    cl.zero_grad()
    torch.cuda.set_sync_debug_mode("error")
    try:
        cl.penalty().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cl.model.head.weight.grad.any()
