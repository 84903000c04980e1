"""For `torchrun -m densecl_benchmarks bench ...`."""

from .cli import app

app(prog_name="densecl")
