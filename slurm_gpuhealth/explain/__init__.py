"""Judge saved logs and tools' output by a node's own rules, or explain a code. Needs no GPU, Slurm or root.

A saved text shows less than a node knows:

- It does not show whether a fault was repaired, so one from before a reboot or a reset is still reported.
- It does not say how many GPUs there should be, which GPUs lie beneath a PCIe port, or how the server is designed.
  Verdicts that depend on those are only warnings, unless `[expect]` decides them.
- It can be forged. Users choose process and file names, newlines included. `file_names`, `process_names` and `records`
  drop most imitations, but not all in `dmesg -r`, `-t` or `-S`, or in nvidia-smi's list of processes. Anyone can write
  `kernel:` lines to syslog, and a job's output says what its owner likes. Raw /dev/kmsg and `journalctl -k -o json`
  cannot be forged in these ways.
"""
