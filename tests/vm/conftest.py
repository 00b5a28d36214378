import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.vm.guest import GuestError
from tests.vm.node import LOG, Node

_EVIDENCE = {
    "journal": "journalctl --no-pager --no-hostname -o short-monotonic -n 150",
    "gpuhc.log": f"tail -n 60 {LOG}",
    "processes": "ps -eo pid,etimes,unit,args --forest | grep -v '\\[.*\\]$'",
}
_running = []


def _evidence(node):
    yield "console", node.console[-4000:]
    try:
        for name, command in _EVIDENCE.items():
            yield name, node.attempt(command, limit=30).output
    except GuestError as error:
        yield "guest", str(error)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and _running:
        report.sections += _evidence(_running[-1])
    return report


@contextmanager
def _started(request, folder):
    """A test file may name another disk as DISK."""
    if not (disks := os.environ.get("GPUHC_TEST_VM")):
        pytest.fail("these tests need a guest's disk; run them with scripts/test-vm")
    with Node(Path(disks, getattr(request.module, "DISK", "current.img")), folder) as node:
        _running.append(node)
        try:
            yield node
        finally:
            _running.remove(node)


# Each node is started by one fixture and awaited by another, so that it is still there to say why a boot failed.
@pytest.fixture(scope="module")
def _shared_node(request, tmp_path_factory):
    with _started(request, tmp_path_factory.mktemp("guest")) as node:
        yield node


@pytest.fixture(scope="module")
def shared_node(_shared_node):
    """One node for all the tests of a file, which saves a boot for each."""
    _shared_node.wait_until_booted()
    return _shared_node


@pytest.fixture
def _node(request, tmp_path):
    with _started(request, tmp_path) as node:
        yield node


@pytest.fixture
def node(_node):
    """A node of the test's own."""
    _node.wait_until_booted()
    return _node
