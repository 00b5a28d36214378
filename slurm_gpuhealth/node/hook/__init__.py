"""What Slurm runs: the Prolog, the Epilog and the health check.

A job waits for its Prolog, so the hooks import neither Typer, Rich nor ClusterShell, and import other code only where
they need it. A healthy Prolog does not import the Slurm client. Slow work is started as a task, which outlives a hook.
"""
