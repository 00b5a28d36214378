import pytest

from slurm_gpuhealth.checks.load import judge
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.load import LoadError, LoadReport, Mishap
from slurm_gpuhealth.sources.load_tools import all_reduce, gpu_burn, gpu_fryer, nvbandwidth
from tests import load_outputs as out
from tests.load_outputs import D2H, ECC, H2D, PEER, SUMMARY, TRANSFERS, burn, nccl, record

FRYERS = pytest.mark.parametrize("fryer", [out.fryer_text, out.fryer_json])
BANDWIDTHS = pytest.mark.parametrize("bandwidth", [out.bandwidth_text, out.bandwidth_json])


def errors(report):
    return [(error.kind, error.ordinal) for error in report.errors]


def speeds(report, metric=None):
    return {measure.ordinal: measure.value for measure in report.measures if metric in (None, measure.metric)}


def test_a_burn_leaves_out_the_first_speed_and_those_that_are_only_repeated():
    first, second = record(30, [80, 80], speeds=[5000, 6000]), record(60, [160, 160], speeds=[20_000, 18_000])
    report = gpu_burn.parse(burn(first, second, second, record(90, [240, 160], speeds=[22_000, 18_000])), 2)
    assert (report.problem, report.errors, speeds(report)) == ("", (), {0: 21, 1: 18})


@pytest.mark.parametrize("count", ["7", "-419430400"])
@pytest.mark.parametrize("finished", [True, False])
def test_a_mismatch_counts_after_the_summary_has_reset_it(count, finished):
    records = record(50, [80, 80], [f"{count}  (WARNING!)", "0 "]), SUMMARY, record(100, [160, 160])
    report = gpu_burn.parse(burn(*records, verdicts=("FAULTY", "OK")) if finished else "".join(records))
    assert (errors(report), bool(report.problem)) == ([("wrong", 0)], not finished)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (burn(record(100, [80, 0])), "no work on its GPU 1"),
        (burn(), "no work on its GPU 0, 1"),
        (burn(record(100, [80]), verdicts=["OK"]), "tested 1 of 2"),
        (burn(*(record(n, [n, min(n, 40)]) for n in range(5, 101, 5))), "stalled on its GPU 1"),
        (burn(record(100, [80, -1], ["0 ", "99  (DIED!)"]), verdicts=("OK", "FAULTY")), "lost the worker on its GPU 1"),
        (
            burn(record(100, [80, 80], ["0 ", "9  (WARNING!)"]), verdicts=("OK", "FAULTY"))
            + "Couldn't init a GPU test: out of memory\n",
            "out of memory",
        ),
        (out.steady_burn().rpartition("\tGPU 1")[0], "verdicts"),
        ("cuInit returned 100 (no device)\nNo CUDA devices\n", "No CUDA devices"),
    ],
    ids=range(8),
)
def test_a_burn_that_did_not_work_convicts_no_gpu(text, problem):
    report = gpu_burn.parse(text, 2)
    assert problem in report.problem
    assert not report.errors


def test_a_worker_that_died_of_an_ecc_error_convicts_its_gpu():
    flood = [record(50, [80, -1], ["0 ", f"{n}  (DIED!)"]) + "read[1] error 0" for n in range(50)]
    assert errors(gpu_burn.parse(f"{burn(*flood)}Failure during compute: {ECC}")) == [("hardware", 1)]


@FRYERS
def test_the_verdicts_of_the_fryer_are_laid_on_their_gpus(fryer):
    healthy = gpu_fryer.parse(fryer({0: 50_000, 1: 49_000}), 2)
    assert (healthy.problem, healthy.errors, speeds(healthy)) == ("", (), {0: 50, 1: 49})
    report = gpu_fryer.parse(fryer({0: 50_000, 1: 30_000}, [(0, "Throttling"), (1, "LowFlops")]), 2)
    assert (report.problem, errors(report)) == ("", [("throttled", 0), ("slow", 1)])


@FRYERS
@pytest.mark.parametrize(("gpu", "whole_node"), [(0, False), (3, True)])
def test_throttling_read_on_a_subset_is_that_of_other_gpus(fryer, gpu, whole_node):
    report = gpu_fryer.parse(fryer({gpu: 50_000}, [(gpu, "Throttling")]), 1, whole_node)
    assert (report.problem, report.errors, len(report.skipped)) == ("", (), 1)


@FRYERS
def test_a_lesser_model_is_not_slow(fryer):
    assert not gpu_fryer.parse(fryer({0: 50_000, 1: 20_000}, [(1, "LowFlops")], {1: "Tesla T4"})).errors


@FRYERS
def test_a_fryer_that_did_not_work_convicts_no_gpu(fryer):
    for text in (
        fryer({0: 50_000, 1: 0}, [(1, "LowFlops"), (1, "ZeroFlops")]),
        fryer({0: 0, 1: 0}),
        fryer({0: 50_000, 1: 9000}, [(1, "LowFlops")]) + "Unable to burn GPU #1: out of memory\n",
        fryer({0: 50_000, 1: 50_000}, [(1, "Other")]),
        fryer({0: 50_000}),
        fryer({0: 50_000, 1: 50_000})[:-15],
    ):
        report = gpu_fryer.parse(text, 2)
        assert (bool(report.problem), report.errors) == (True, ()), text


@pytest.mark.parametrize("layout", ["2.9", "2.13", "recent"])
@pytest.mark.parametrize("split", ["", "4gpu-a:7:9 [0] NCCL INFO Connected 2 rings\n4gpu-a:7:8 [1] NCCL INFO 5\n"])
@pytest.mark.parametrize("tag", ["", "[1,0]<stdout>:"])
def test_an_all_reduce_gives_the_speed_of_its_largest_size(layout, split, tag):
    text = nccl("2e-07" if layout == "2.9" else "0", layout=layout, split=split)
    report = all_reduce.parse(tag + text.replace("\n", "\n" + tag), 2)
    assert (report.problem, report.errors, report.skipped, speeds(report)) == ("", (), (), {None: 200})


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (nccl("1.31072e+06").partition("# Out")[0], "wrong"),
        (nccl("3e+01", "2 FAILED", layout="2.9"), "wrong"),
        (nccl(average="FAILED"), "slow"),
        (f"n1: Test CUDA failure common.cu:1 '{ECC}'", "hardware"),
        ("n1:7:7 [0] a.cc:1 NCCL WARN Cuda failure 'uncorrectable NVLink error detected'", "hardware"),
    ],
    ids=range(5),
)
def test_a_bad_all_reduce_names_no_gpu(text, kind):
    assert errors(all_reduce.parse(text)) == [(kind, None)]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (nccl().partition("# Out")[0], "did not finish"),
        (nccl(ranks=3), "tested 3 of 2"),
        ("n1: Test CUDA failure common.cu:1 'out of memory'", "out of memory"),
        ("n1: Test NCCL failure common.cu:1 'unhandled system error / '", "system error"),
        ("n1: Test timeout (60s) common.cu:1", "timeout"),
    ],
    ids=range(5),
)
def test_an_all_reduce_that_did_not_work_convicts_nothing(text, problem):
    report = all_reduce.parse(text, 2)
    assert (problem in report.problem, report.errors) == (True, ())


def test_one_gpu_has_no_bus_bandwidth_and_unchecked_values_are_reported():
    alone = all_reduce.parse(nccl(ranks=1), 1)
    assert (alone.problem, alone.measures, len(alone.skipped)) == ("", (), 1)
    assert "turned off" in all_reduce.parse(nccl("N/A")).skipped[0]


@BANDWIDTHS
@pytest.mark.parametrize("both_ways", [True, False])
def test_one_slow_gpu_does_not_drag_its_peers_down(bandwidth, both_ways):
    back = 100 if both_ways else 300
    peer = [[None, back, 300], [100, None, 100], [300, back, None]]
    report = nvbandwidth.parse(bandwidth({H2D: [[50, 51, 52]], D2H: [[50] * 3], PEER: peer}, 3), 3)
    assert (report.problem, speeds(report, "nvbandwidth.peer")) == ("", {0: 300, 1: 100, 2: 300})
    assert speeds(report, "nvbandwidth.h2d") == {0: 50, 1: 51, 2: 52}


@BANDWIDTHS
def test_only_the_copy_between_gpus_may_be_waived(bandwidth):
    report = nvbandwidth.parse(bandwidth({**TRANSFERS, PEER: "Waived"}), 2)
    assert (report.problem, len(report.skipped), len(report.measures)) == ("", 1, 4)
    for change in ({H2D: "Waived"}, {PEER: "Error"}, {D2H: [[50, 0]]}):
        assert nvbandwidth.parse(bandwidth({**TRANSFERS, **change}), 2).problem
    assert nvbandwidth.parse(bandwidth({PEER: "Waived"})).problem


def test_corruption_is_found_before_the_json_and_within_it():
    for text in (
        " Invalid value when checking the pattern at 0x7f\n" + out.bandwidth_json({H2D: "Running"}),
        out.bandwidth_json({H2D: "Running"}, error="ASSERT in expression h_errorFlag == 0 in f()"),
    ):
        assert errors(nvbandwidth.parse(text)) == [("wrong", None)]


def test_findings_name_the_gpu_at_that_place_and_keep_the_tools_words_out_of_a_failure():
    gpus = [Gpu(5, "GPU-a"), Gpu(2, "GPU-b")]
    mishaps = [LoadError(kind, "ours", n, "theirs") for n, kind in enumerate(Mishap)]
    found = judge(LoadReport("probe", "cut\nshort", errors=tuple(mishaps), skipped=("no NVLS",)), gpus)
    assert [(f.status, f.code, f.gpu, f.summary, f.remedy) for f in found] == [
        ("failure", "probe", gpus[0], "ours", "reset"),
        ("failure", "probe", gpus[1], "ours", "reset"),
        ("failure", "probe", None, "ours", "retest"),
        ("unknown", "probe", None, "cut short", "none"),
        ("ok", "skipped", None, "no NVLS", "none"),
    ]
    assert [f.basis for f in found[:3]] == ["conclusive", "conclusive", "circumstantial"]
