"""MemSpecLimit and CoreSpecCount under cgroup v1, without systemd. tests/vm has them under cgroup v2 with systemd."""

import os
import re

import pytest

from slurm_gpuhealth.sim import cgroups
from tests.helpers import requalify, write_script

pytestmark = pytest.mark.skipif(not cgroups.available(), reason="it needs root and cgroup v1")


@pytest.fixture
def limited(make_cluster):
    cluster = make_cluster(nodes=1, spec_limits=True)
    # It takes 400 MB, which slurmd's cgroup does not have.
    record = f"cat /proc/self/cgroup /proc/self/status >{cluster.dir}/seen"
    probe = f"{record} && dd if=/dev/zero of=/dev/null bs=400M count=1"
    probe += f' && exec {cluster["node01"].dir}/bin/torch-python "$@"'
    cluster.configure(load={"tests": ["probe"]}, paths={"torch_python": write_script(cluster.dir / "probe", probe)})
    return cluster


def test_a_load_test_has_the_whole_node(limited):
    assert requalify(limited, "node01")["node01"]["result"] == "resumed"
    seen = (limited.dir / "seen").read_text()
    mask = re.search(r"Cpus_allowed:\s+(\S+)", seen)[1].replace(",", "")
    assert int(mask, 16).bit_count() >= len(os.sched_getaffinity(0)) and "/slurm/system" not in seen


def test_a_load_test_that_cannot_leave_the_limits_is_not_run_and_blames_no_gpu(limited):
    limited.run("mount", "-t", "tmpfs", "-o", "ro", "none", "/sys/fs/cgroup").check_returncode()
    node = requalify(limited, "node01")["node01"]
    assert node["result"] == "unknown" and "cannot leave slurmd's cgroup" in node["why"]
    assert not (limited.dir / "seen").exists()
