"""The CUDA path: run or interpreted, compiled for real GPUs, and free of host synchronisation."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tiny import consolidated, disturb

triton = pytest.importorskip("triton")

from densecl._kernels import _has_triton, cuda  # noqa: E402


@pytest.mark.parametrize("where", ["interpreter", pytest.param("GPU", marks=pytest.mark.cuda)])
def test_the_kernels_match_their_references(where):
    # Triton reads the switch when it is imported, so this takes a process of its own.
    interpret = {} if where == "GPU" else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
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
    return compiled.asm["ptx"]


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(capability, gradient):
    pointers = {"table": "*i64", "owners": "*i32", "results": "*i64" if gradient else "*fp32", "scale": "*fp32"}
    code = compile_for(capability, cuda.quadratic_kernel, pointers, {"GRADIENT": gradient, "BLOCK": cuda.BLOCK})
    assert "ld.global.v4" in code and ("st.global.v4" in code) == gradient
    pointers = dict.fromkeys(["student", "gradient"], "*bf16") | dict.fromkeys(
        ["teacher", "weights", "scale", "sums"], "*fp32"
    )
    constants = {"TEMPERATURE": 2.0, "WEIGHTED": gradient, "GRADIENT": gradient, "HEIGHT": 32, "WIDTH": 128}
    compile_for(capability, cuda.divergence_kernel, pointers, constants)


def test_without_a_c_compiler_triton_is_passed_over(monkeypatch):
    class Unbuilt:
        @property
        def active(self):
            raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(triton.runtime, "driver", Unbuilt())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    assert not _has_triton.__wrapped__()


@pytest.mark.cuda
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
    assert _has_triton()
