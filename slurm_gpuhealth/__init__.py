"""GPU health for Slurm: detect a fault, drain the node, requalify it, resume it."""

__version__ = "0.2.0"
