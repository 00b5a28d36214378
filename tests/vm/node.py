"""The guest as a Slurm node with gpuhc. Its configuration is in root/.

The simulator's stand-ins are installed where NVIDIA's programs would be, so gpuhc has no [paths]. The node is set up
to be awkward:

- Its NodeName is not its host name, and its config acts only under the NodeName.
- slurmd holds the GPUs open through Slurm's own NVML plugin, and is confined by MemSpecLimit and CoreSpecCount.
- nvidia-persistenced, a unit that requires it, and a stand-in nvidia_drm module also prevent a reset.
- A reset turns persistence mode off, and lifts a power cap.
"""

import json
import re
import shlex

from tests.vm.guest import Guest

UNITS = ("nvidia-persistenced", "site-monitor", "slurmd", "gpuhc-watch")
LOG = "/var/lib/gpuhc/gpuhc.log"
CONFIG = "/etc/gpuhc/gpuhc.toml"
TEXTFILE = "/var/lib/site/gpuhc.prom"
GPU_SETTINGS_AT_BOOT = [(True, 500)] * 2
MACHINE = "/var/lib/sim/gpu01"


class Node(Guest):
    def wait_until_booted(self):
        state = self.attempt("until [ -S /run/systemd/private ]; do sleep 1; done; systemctl is-system-running --wait")
        assert state.output == "running", self.run("systemctl --failed")
        self.wait_until_idle()

    def wait_until_idle(self):
        self.wait("sinfo -h -n gpu01 -o %T | grep -x idle")

    @property
    def state(self):
        return self.run("sinfo -h -n gpu01 -o %T")

    @property
    def reason(self):
        return self.run("sinfo -h -n gpu01 -o %E")

    def main_pid(self, unit):
        return int(self.run(f"systemctl show -p MainPID --value {unit}"))

    def write(self, path, text, append=False):
        self.run(f"printf %s {shlex.quote(text)} {'>>' if append else '>'}{path}")

    def edit_config(self, old, new):
        text = self.run(f"cat {CONFIG}")
        assert text.count(old) == 1
        self.write(f"{CONFIG}.new", f"{text.replace(old, new)}\n")
        self.run(f"mv {CONFIG}.new {CONFIG}")

    def inject(self, fault, gpu=0):
        self.run(f"hardware inject {fault} {gpu}")

    @property
    def log(self):
        return self.run(f"cat {LOG}")

    def wait_for_log(self, pattern, count=1):
        """Wait until so many lines of gpuhc's log match, and give the last of them."""
        return self.wait(f"grep -E -m {count} {shlex.quote(pattern)} {LOG} | sed -n {count}p | grep .")

    def wait_for_result(self, count=1):
        """How the worker's first request ended, or its second and so on."""
        return self.wait_for_log(": result: ", count).partition(": result: ")[2]

    def calls(self, prefix):
        """The commands that the stand-in tools have been given."""
        return [line for line in self.run(f"cat {MACHINE}/calls.log").splitlines() if line.startswith(prefix)]

    @property
    def gpu_settings(self):
        """Each GPU's persistence mode and power limit."""
        gpus = json.loads(self.run(f"cat {MACHINE}/hardware.json"))["gpus"]
        return [(gpu["persistence"], gpu["power_limit"]) for gpu in gpus]

    @property
    def units_holding_gpus(self):
        holders = self.attempt("find /proc/[0-9]*/fd -lname '/dev/nvidia[0-9]*' -printf '%h/../cgroup\n' | xargs cat")
        return set(re.findall(r"^0::/system.slice/([\w-]+)\.service", holders.output, re.MULTILINE))

    @property
    def stopped_units(self):
        states = self.attempt(f"systemctl is-active {' '.join(UNITS)}").output.split()
        return [unit for unit, state in zip(UNITS, states, strict=True) if state != "active"]

    @property
    def has_nvidia_drm(self):
        return self.attempt("test -d /sys/module/nvidia_drm").code == 0

    def wait_for_a_health_check(self):
        self.wait(f"test -e {TEXTFILE} -a -e /var/lib/gpuhc/latest.json")

    def stop_health_checks(self):
        """A check that is running ends first, and so does what it started."""
        self.run("flock /run/health-check.lock touch /run/no-health-checks")
        self.wait("! pgrep -f 'node[.](hook|exporter)'")

    def start_health_checks(self):
        self.run("rm /run/no-health-checks")

    def let_slurmd_outlive_persistenced(self):
        """Without its Requires=, slurmd stops for a reset only if gpuhc sees that it holds the GPUs."""
        self.run("sed -i /^Requires=/d /etc/systemd/system/slurmd.service.d/site.conf && systemctl daemon-reload")

    def run_gpu_job(self):
        """Run a job that asks for one GPU, and give the device files that it could open."""
        script = "for gpu in /dev/nvidia[0-9]; do if (: <$gpu) 2>/dev/null; then echo $gpu; fi; done"
        return self.run(f"srun --quiet --gres=gpu:1 sh -c {shlex.quote(script)}").split()
