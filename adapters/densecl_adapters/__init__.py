"""What densecl knows about families of models. They use only what `densecl` exports."""

from .fcn8s import FCN8s

__all__ = ["FCN8s"]
