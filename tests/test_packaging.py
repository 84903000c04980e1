"""What users install: the wheel, and a plugin in a package of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_and_the_example_plugin_work_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*install, ROOT, ROOT / "plugins" / "example"], check=True)
    packages = {path.parent.name for path in site.glob("*/py.typed")}
    assert packages == {"densecl", "densecl_plugins", "densecl_adapters", "densecl_benchmarks", "densecl_example"}
    assert (site / "densecl_benchmarks" / "update" / "report.html").exists()
    code = """
import torch, densecl
cl = densecl.wrap(torch.nn.Conv2d(3, 2, 1), {"old": ""}, ["sensitivity"])
cl.consolidate([torch.randn(2, 3, 4, 4)])
cl.model.bias.data += 1
from densecl import testing
suites = {"sensitivity": testing.CHECKS, "normals": testing.KIND_CHECKS, "bottleneck": testing.CAPACITY_CHECKS}
for name, checks in suites.items():
    for check in checks:
        check(name)
print(densecl.__file__, cl.penalty().item() > 0)
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert output.strip() == f"{site / 'densecl' / '__init__.py'} True"
