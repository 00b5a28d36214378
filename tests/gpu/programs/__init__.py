"""Programs that use the GPU. Each runs in a process of its own, and prints JSON lines."""
