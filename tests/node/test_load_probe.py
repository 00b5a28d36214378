"""The load probe, run for real on the CPU. Importing torch takes seconds, so one run answers many questions."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from slurm_gpuhealth import sources
from slurm_gpuhealth.model.load import METRICS, PAIR_METRIC, Mishap
from slurm_gpuhealth.sources.load_probe_report import PHASES, parse
from slurm_gpuhealth.sources.load_probe_vote import FORMATS

PROBE = str(Path(sources.__file__).with_name("load_probe.py"))
UUIDS = ("GPU-aaaa", "GPU-bbbb")
# With no time to fill, a phase takes its fewest steps: 12, or 18 writes of the memory pattern.
BRIEFLY = ("--seconds", "0", "--device", "cpu")
PAIR = ("--address", "127.0.0.1", "--port", "29500")

# The start of a driver. It takes the faults and the phases from its arguments, and tracks the phase and the device.
FOLLOW_PHASES = """
import collections, gc, json, os, runpy, sys
gc.disable()
import torch

faults, phases, sys.argv = json.loads(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:]
write, calls, ordinal = os.write, collections.Counter(), None

def follow(fd, data):
    global ordinal
    if fd == 1:
        line = json.loads(data)
        ordinal = line["ordinal"]
        if line["event"] in ("done", "skipped"):
            phases.pop(0)
    return write(fd, data)

os.write = follow
"""

# Runs the probe unchanged, on a torch that misbehaves once, late, in each given phase on the given device.
DRIVER = f"""{FOLLOW_PHASES}
import signal, time
import torch.distributed as dist

monotonic = time.monotonic

def misbehave(owner, name, result, in_phases):
    real = getattr(owner, name)
    def wrapped(*args, **options):
        returned = real(*args, **options)
        if phases[0] in in_phases:
            calls[phases[0]] += 1
            fault, device = faults.get(phases[0], (None, None))
            if device == ordinal and calls[phases[0]] == 12:
                globals()[fault](result(*args, **options))
        return returned
    setattr(owner, name, wrapped)

def flip(tensor):
    tensor.view(-1).view(torch.uint8)[-8] ^= 1  # the least bit of an element

def die(tensor):
    os.kill(os.getpid(), signal.SIGKILL)

def ecc(tensor):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered\\nCUDA kernel errors might be reported later")

def hang(tensor):
    open("hung", "w").close()
    time.sleep(1000)

time.monotonic = lambda: monotonic() * (1000 if os.path.exists("hurry") else 1)
misbehave(torch.Tensor, "copy_", lambda target, *_, **__: target, set(phases) - {{"all_reduce", "pair"}})
misbehave(torch, "mm", lambda *_, out: out, ("fp32", "bf16"))
misbehave(dist, "all_reduce", lambda tensor: tensor, ("all_reduce", "pair"))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def start(sandbox, *args, faults=None, python=(), uuids=UUIDS):
    phases = ["pair"] if "--pair-rank" in args else PHASES
    driver = ("-c", DRIVER, json.dumps(faults), json.dumps(phases)) if faults else ()
    env = {"CUDA_VISIBLE_DEVICES": ",".join(uuids), "SLURMD_NODENAME": "node01"}
    return sandbox.start(sys.executable, "-I", *python, *driver, PROBE, *args, env=env)


def finish(child, pair=False, uuids=UUIDS):
    return parse(*child.communicate(timeout=200), uuids, pair)


def convictions(report):
    return [(error.kind, error.text, error.ordinal) for error in report.errors]


def start_hanging(sandbox):
    child = start(sandbox, *BRIEFLY, faults={"memory": ("hang", 1)})
    sandbox.wait(lambda: (sandbox.dir / "work/hung").exists() or child.poll() is not None, "a process to hang", 200)
    assert child.poll() is None, child.communicate()
    return child


def test_healthy_devices_give_every_metric(sandbox):
    report = finish(start(sandbox, "--seconds", "0.5", "--device", "cpu"))
    assert (report.problem, report.errors, report.skipped) == ("", (), ()), report.output
    each = {metric for metric in METRICS if metric.startswith("probe.")} - {"probe.all_reduce"}
    expected = {(metric, ordinal) for metric in each for ordinal in (0, 1)} | {("probe.all_reduce", None)}
    assert {(measure.metric, measure.ordinal) for measure in report.measures} == expected


def test_one_flipped_bit_late_in_any_phase_is_caught_on_its_device(sandbox):
    devices = {phase: index % 2 for index, phase in enumerate(p for p in PHASES if p not in FORMATS)}
    report = finish(start(sandbox, *BRIEFLY, faults={phase: ("flip", device) for phase, device in devices.items()}))
    assert report.problem == "", report.output
    wrong = [json.loads(line) for line in report.output.splitlines() if line.startswith('{"event": "wrong"')]
    assert sorted((line["phase"], line["ordinal"]) for line in wrong) == sorted(devices.items())
    assert all(line["detail"].startswith("1 of ") for line in wrong)
    assert set(convictions(report)) == {
        (Mishap.WRONG, "memory did not keep a test pattern", 0),
        (Mishap.WRONG, "a copy within GPU memory was corrupted", 1),
        (Mishap.WRONG, "a copy from host to GPU was corrupted", 0),
        (Mishap.WRONG, "a copy from GPU to host was corrupted", 1),
        (Mishap.WRONG, "an FP32 matrix product was wrong", 0),
        (Mishap.WRONG, "a BF16 matrix product was wrong", 1),
        (Mishap.WRONG, "an all-reduce gave a wrong sum", 0),
    }


def test_the_products_are_exact_at_a_gpus_depth_however_they_are_summed(sandbox):
    script = """
import runpy, sys
probe = runpy.run_path(sys.argv[1])
import torch
a, b, wanted = probe["operands"](probe["SIZES"]["cuda"].matrix)
a, b, wanted = a[:24].double(), b[:, :24].double(), wanted[:24, :24].double()
assert all(torch.equal(matrix.bfloat16().double(), matrix) for matrix in (a, b, wanted))
assert torch.equal(a @ b, wanted) and wanted.unique().numel() > 50
assert min(a.count_nonzero(), b.count_nonzero()) > 0.9 * a.numel()
terms = a[:, None, :] * b.t()[None, :, :]
assert max(terms.clamp(min=0).sum(2).max(), -terms.clamp(max=0).sum(2).min()) < 2**24
splits = terms.cumsum(2)[:, :, 7::8]
assert splits.abs().max() <= 128
"""
    ran = sandbox.run(sys.executable, "-I", "-c", script, PROBE)
    assert ran.returncode == 0, ran.stderr


def test_a_killed_process_is_a_problem_and_no_conviction(sandbox):
    report = finish(start(sandbox, *BRIEFLY, faults={"fp32": ("die", 1)}))
    assert (report.problem, report.errors) == ("the probe stopped on device 1: its process was killed by signal 9", ())
    assert ("probe.memory", 1) in {(measure.metric, measure.ordinal) for measure in report.measures}
    assert not sandbox.processes("node01")


def test_an_ecc_error_convicts_its_device(sandbox):
    report = finish(start(sandbox, *BRIEFLY, faults={"memory": ("ecc", 0)}, uuids=UUIDS[:1]), uuids=UUIDS[:1])
    assert convictions(report) == [(Mishap.HARDWARE, "CUDA reported an uncorrectable ECC error", 0)]


def test_a_hung_process_ends_the_probe(sandbox):
    child = start_hanging(sandbox)
    (sandbox.dir / "work/hurry").touch()
    report = finish(child)
    assert "1 made no progress" in report.problem and not report.errors
    assert not sandbox.processes("node01")


def test_nothing_outlives_a_killed_parent(sandbox):
    child = start_hanging(sandbox)
    assert len(sandbox.processes("node01")) == 3
    os.kill(sandbox.child_of(child.pid), signal.SIGKILL)
    sandbox.wait(lambda: not sandbox.processes("node01"), "the probe's processes to end")
    report = finish(child)
    assert "did not finish" in report.problem and not report.errors


def test_without_torch_it_says_what_to_install(sandbox):
    report = finish(start(sandbox, *BRIEFLY, python=["-S"]))
    assert not report.installed and not report.errors
    assert "probe extra" in report.problem and "paths.torch_python" in report.problem


def test_without_cuda_it_does_not_fall_back_to_the_cpu(sandbox):
    report = finish(start(sandbox, "--seconds", "0"))
    assert "torch cannot use CUDA" in report.problem
    assert (report.installed, report.measures, report.errors) == (True, (), ())


def test_a_pair_stops_together_checks_its_sums_and_is_as_fast_as_its_slowest_rail(sandbox):
    second = start(sandbox, "--pair-rank", "1", *PAIR, *BRIEFLY, faults={"pair": ("flip", 1)})
    first = start(sandbox, "--pair-rank", "0", *PAIR, "--seconds", "1000", "--device", "cpu")
    reports = [finish(child, pair=True) for child in (first, second)]
    for report in reports:
        assert (report.test, report.problem) == ("pair", ""), report.output
        speeds = {measure.ordinal: measure.value for measure in report.measures if measure.metric == PAIR_METRIC}
        assert speeds.keys() == {None, 0, 1} and speeds[None] == min(speeds[0], speeds[1])
    wrong = (Mishap.WRONG, "an all-reduce between two nodes gave a wrong sum on rail 1", None)
    assert [convictions(report) for report in reports] == [[], [wrong]]


def test_a_partner_that_never_comes_is_a_problem(sandbox):
    report = finish(start(sandbox, "--pair-rank", "0", *PAIR, "--wait", "0.2", *BRIEFLY), pair=True)
    assert report.problem == "the probe stopped: the other node did not connect within 0.2 s"
    assert (report.measures, report.errors) == ((), ())


def lines(*extra, without=(), uuids=UUIDS):
    said = [{"event": "gpu", "ordinal": ordinal, "uuid": uuid} for ordinal, uuid in enumerate(uuids)]
    said += [
        {"event": "done", "ordinal": ordinal, "phase": phase, "speed": 10.0, "digest": "same"}
        for phase in PHASES
        for ordinal in (0, 1)
        if (phase, ordinal) not in without
    ]
    return "\n".join(map(json.dumps, [*said, *extra]))


def test_a_phase_must_be_finished_or_skipped_for_a_reason():
    skip = {"event": "skipped", "ordinal": 1, "phase": "bf16", "why": "needs Ampere or later"}
    assert "bf16 phase on device 1" in parse(lines(without=[("bf16", 1)]), "", UUIDS).problem
    report = parse(lines(skip, without=[("bf16", 1)]), "", UUIDS)
    assert (report.problem, report.skipped) == ("", ("BF16: needs Ampere or later",))


@pytest.mark.parametrize("out", ["", "[1]\n{", lines(uuids=UUIDS[::-1]), lines(uuids=(*UUIDS, "GPU-cccc"))])
def test_nonsense_and_other_gpus_prove_nothing(out):
    report = parse(out, "", UUIDS)
    assert report.problem and not report.measures


def test_a_wrong_sum_that_several_saw_names_no_gpu():
    wrong = [{"event": "wrong", "ordinal": ordinal, "phase": "all_reduce"} for ordinal in (0, 1)]
    assert [error.ordinal for error in parse(lines(*wrong), "", UUIDS).errors] == [None]


@pytest.mark.parametrize(
    ("text", "err", "expected"),
    [
        ("CUDA out of memory. Tried to allocate 256.00 MiB", "", []),
        ("CUDA error: an illegal memory access was encountered", "", []),
        ("CUDA error: uncorrectable NVLink error detected during the execution", "", [None]),
        ("its process was killed by signal 6", "what(): CUDA error: uncorrectable ECC error encountered", [None]),
    ],
)
def test_only_errors_that_hardware_causes_convict(text, err, expected):
    report = parse(lines({"event": "error", "ordinal": 1, "text": text}), err, UUIDS)
    assert report.problem
    assert [(error.kind, error.ordinal) for error in report.errors] == [(Mishap.HARDWARE, each) for each in expected]


def test_a_kill_is_named_before_its_echo():
    echo = {"event": "error", "ordinal": 0, "text": "Connection reset by peer"}
    kill = {"event": "error", "ordinal": 1, "text": "its process was killed by signal 9", "code": -9}
    assert "device 1: its process was killed" in parse(lines(echo, kill), "", UUIDS).problem
