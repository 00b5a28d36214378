import os
import signal
import sys
from contextlib import ExitStack

import pytest
from hypothesis import settings

from slurm_gpuhealth.sim.cluster import Cluster
from slurm_gpuhealth.sim.sandbox import Sandbox
from tests import guard

sys.addaudithook(guard.audit)
# A shell starts background commands with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.umask(0o022)  # root refuses a config that others can write

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")


# They install and remove system packages, so they run only in the chroot of scripts/test-slurm.
collect_ignore = [] if os.environ.get("GPUHC_CHROOT") == "inside" else ["packages"]
# They need the disks that scripts/test-vm builds.
collect_ignore += [] if os.environ.get("GPUHC_TEST_VM") else ["vm"]


def pytest_itemcollected(item):
    item.add_marker(item.path.parent.name)


def pytest_collection_modifyitems(items):
    """The slow ones first, so that none is left to run alone at the end."""
    items.sort(key=lambda item: (not item.get_closest_marker("timeout"), not item.get_closest_marker("slurm")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"no test may be skipped in CI: {report.longrepr}"
    if report.failed:
        for value in getattr(item, "funcargs", {}).values():
            for sandbox in getattr(value, "made", [value] if isinstance(value, Sandbox) else []):
                patterns = ("nodes/*/state/gpuhc.log", "nodes/*/state/hook-error", "slurm/*.log")
                for log in sorted(log for pattern in patterns for log in sandbox.dir.glob(pattern)):
                    report.sections.append((str(log.relative_to(sandbox.dir)), log.read_text()[-2500:]))
    return report


@pytest.fixture
def sandbox():
    """One simulated node, node01, and no Slurm."""
    with Sandbox() as made:
        yield made


@pytest.fixture
def make_cluster():
    with ExitStack() as stack:

        def make(*args, **options):
            make.made.append(stack.enter_context(Cluster(*args, **options)))
            return make.made[-1]

        make.made = []
        yield make


@pytest.fixture
def cluster(make_cluster):
    """One simulated node, node01, on real Slurm."""
    return make_cluster(nodes=1)
