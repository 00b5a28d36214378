"""The loop on a cluster with slurmdbd, which enforces associations and accounts for GPUs."""

import pytest

from tests.vm.node import CONFIG

pytestmark = pytest.mark.timeout(1800)

SLURMDBD_CONF = """DbdHost=rack1-u07
SlurmUser=slurm
PidFile=/run/slurmdbd/slurmdbd.pid
MessageTimeout=60
StorageType=accounting_storage/mysql
StorageUser=slurm
StoragePass=slurm
"""
SLURM_CONF = """AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=rack1-u07
AccountingStorageEnforce=associations,limits
AccountingStorageTRES=gres/gpu
JobAcctGatherType=jobacct_gather/cgroup
"""


@pytest.fixture(scope="module")
def accounted(shared_node):
    node = shared_node
    node.run("systemctl stop gpuhc-watch slurmd slurmctld && rm -r /var/lib/slurm/slurmctld/*")
    node.run("systemctl start mariadb")
    node.run("""mariadb -e "GRANT ALL ON slurm_acct_db.* TO slurm@localhost IDENTIFIED BY 'slurm'" """)
    node.run("install -o slurm -m 600 /dev/null /etc/slurm/slurmdbd.conf")
    node.write("/etc/slurm/slurmdbd.conf", SLURMDBD_CONF)
    node.write("/etc/default/slurmdbd", "LD_LIBRARY_PATH=/opt/libmariadb/usr/lib/x86_64-linux-gnu\n")
    node.write("/etc/slurm/slurm.conf", SLURM_CONF, append=True)
    node.write(CONFIG, '\n[jobs]\non_fault = "requeue"\n', append=True)
    node.run("systemctl start slurmdbd")
    node.wait("sacctmgr show cluster")
    node.run("sacctmgr -i add cluster vm && systemctl start slurmctld slurmd gpuhc-watch")
    node.wait_until_idle()
    return node


def test_a_ruined_job_is_requeued_and_runs_again_once_the_node_has_resumed(accounted):
    node = accounted
    script = 'echo started; [ -n "$SLURM_RESTART_COUNT" ] || sleep infinity'
    job = node.run(f"sbatch --parsable --gres=gpu:2 --open-mode=append -o job.out --wrap '{script}'")
    node.wait("grep started job.out")
    node.inject("double-bit-error", gpu=1)
    assert node.wait_for_result() == "resumed"
    runs = node.wait(f"sacct -j {job} -X --duplicates -n -P -o State | paste -s -d, | grep COMPLETED")
    assert runs == "REQUEUED,COMPLETED"
    assert "gpuhc: hardware fault on gpu01 GPU 1" in node.run("cat job.out")
    node.wait("sacctmgr -n -P show event format=Reason | grep '^gpuhc: .*xid48'")


def test_requalify_resets_the_gpus_where_they_are_accounted(accounted):
    node = accounted
    node.let_slurmd_outlive_persistenced()
    node.wait_until_idle()
    resets = len(node.calls("nvidia-smi --gpu-reset"))
    assert "resumed" in node.run("gpuhc requalify gpu01 --repair reset")
    assert len(node.calls("nvidia-smi --gpu-reset")) == resets + 1
    assert "reset failed" not in node.log
    assert node.stopped_units == []


def test_a_circumstantial_failure_drains_under_the_fleets_lock(accounted):
    node = accounted
    node.wait_until_idle()
    node.edit_config("gpus = 2", "gpus = 2\nnvlinks = 19")
    node.wait("sinfo -h -n gpu01 -o %E | grep -F '(circumstantial)'")
    node.wait("sacctmgr -n -P show reservation format=Name | grep -x gpuhc_lock")
    node.wait("! scontrol show reservation | grep gpuhc_lock")
