"""Simulated GPU nodes on a private, real Slurm cluster, for `gpuhc demo` and the tests.

The product has no branch for the simulator. The stand-ins lie beneath the real code, and are reached through [paths]:
NVML and CUDA as C libraries, NVIDIA's programs and the load tools as Python modules, and the kernel as a file of kmsg
records, a boot id and a sysfs tree. `scontrol reboot` starts those afresh and restarts slurmd.

There is no systemd, cgroup v2, slurmdbd, real kernel log or real reboot. The VM of scripts/test-vm has those.
"""
