"""The probe's vote between GPUs: run for real on the CPU with planted faults, and counted from made-up lines."""

import json
import sys

import pytest

from slurm_gpuhealth.model.load import Mishap
from slurm_gpuhealth.sources.load_probe_report import PHASES, parse
from slurm_gpuhealth.sources.load_probe_vote import FORMATS
from tests.node.test_load_probe import BRIEFLY, FOLLOW_PHASES, PROBE, convictions

UUIDS = ("GPU-aaaa", "GPU-bbbb", "GPU-cccc")

# Runs the probe unchanged, on a torch whose multiplications have a fault in each given phase on the given device.
DRIVER = f"""{FOLLOW_PHASES}
def stuck(real, a, b, **options):
    # One input's lowest bit is stuck at 0, which small integers in a float would never show.
    bits = a.clone()
    bits.view(torch.uint8)[:, :: a.element_size()] &= 0xFE
    return real(bits, b, **options)

def once(real, a, b, **options):
    product = real(a, b, **options)
    if calls[phases[0]] == 7:
        product.view(-1).view(torch.uint8)[-8] ^= 1
    return product

def unsupported(real, a, b, **options):
    raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling cublasLtMatmul")

def ecc(real, a, b, **options):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

def misbehave(name):
    real = getattr(torch, name)
    def wrapped(*args, **options):
        calls[phases[0]] += 1
        assert (torch.get_float32_matmul_precision() == "high") == (phases[0] == "vote_tf32")
        assert "NVIDIA_TF32_OVERRIDE" not in os.environ
        fault, devices = faults.get(phases[0], (None, ()))
        return globals()[fault](real, *args, **options) if ordinal in devices else real(*args, **options)
    setattr(torch, name, wrapped)

for name in ("mm", "_int_mm", "_scaled_mm"):
    misbehave(name)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run(sandbox, faults, uuids=UUIDS):
    env = {"CUDA_VISIBLE_DEVICES": ",".join(uuids), "NVIDIA_TF32_OVERRIDE": "0"}
    argv = (sys.executable, "-I", "-c", DRIVER, json.dumps(faults), json.dumps(PHASES), PROBE, *BRIEFLY)
    return parse(*sandbox.start(*argv, env=env).communicate(timeout=200), uuids)


def test_a_stuck_low_bit_passes_the_exact_product_and_is_outvoted_in_every_format(sandbox):
    report = run(sandbox, {phase: ("stuck", [1]) for phase in ("fp32", *FORMATS)})
    assert (report.problem, report.skipped) == ("", ()), report.output
    text = "its BF16, FP16, TF32, FP32, FP64, INT8, FP8 products differ from those of identical GPUs"
    assert convictions(report) == [(Mishap.WRONG, text, 1)]


def test_one_flipped_bit_is_outvoted_and_a_format_that_is_not_supported_is_skipped(sandbox):
    report = run(sandbox, {"vote_fp64": ("once", [2]), "vote_int8": ("unsupported", [0, 1, 2])})
    assert report.problem == "", report.output
    assert convictions(report) == [(Mishap.WRONG, "its FP64 products differ from those of identical GPUs", 2)]
    [skipped] = report.skipped
    assert skipped.startswith("INT8 on random data: PyTorch") and "NOT_SUPPORTED" in skipped


def test_a_hardware_error_is_not_taken_for_a_missing_format(sandbox):
    report = run(sandbox, {"vote_fp8": ("ecc", [0])}, UUIDS[:1])
    assert convictions(report) == [(Mishap.HARDWARE, "CUDA reported an uncorrectable ECC error", 0)]


def counted(digests, kinds=None):
    """Each letter is one GPU's FP64 digest. With "~" its repeats differed, and with "-" it never finished."""
    said = []
    for ordinal, (digest, kind) in enumerate(zip(digests, kinds or "H" * len(digests), strict=True)):
        said.append({"event": "gpu", "ordinal": ordinal, "kind": kind})
        for phase in PHASES:
            own = digest if phase == "vote_fp64" else "a"
            result = {"speed": 1, "digest": "a" if own == "~" else own, "changed": int(own == "~")}
            said += [] if own == "-" else [{"event": "done", "ordinal": ordinal, "phase": phase, **result}]
    return parse("\n".join(map(json.dumps, said)), "", [f"GPU-{n}" for n in range(len(digests))])


@pytest.mark.parametrize(
    ("digests", "kinds", "blamed"),
    [("aa", None, []), ("aab", None, [2]), ("~aa", None, [0]), ("abaaacaa", None, [1, 5]), ("aaabb", "HHHAA", [])],
)
def test_a_majority_of_like_gpus_blames_the_rest(digests, kinds, blamed):
    report = counted(digests, kinds)
    assert (report.problem, [error.ordinal for error in report.errors], report.skipped) == ("", blamed, ())


@pytest.mark.parametrize("digests", ["~", "ab", "a~", "abc", "aabb", "~~~", "aabc", "a~~"])
def test_with_no_majority_nobody_is_blamed_and_nothing_is_proven(digests):
    report = counted(digests)
    assert not report.errors and report.problem.startswith("FP64 products") and "no majority" in report.problem


def test_the_gpus_that_finished_first_are_no_majority():
    report = counted("aab--")
    assert not report.errors and "did not finish" in report.problem


def test_a_gpu_without_a_like_gpu_is_said_not_to_have_voted():
    report = counted("aab", "HHA")
    assert (report.problem, report.errors) == ("", ())
    assert report.skipped == ("the vote of device 2: there is no identical GPU to compare with",)
