import math
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import slow_gpus
from slurm_gpuhealth.checks import datasheet
from slurm_gpuhealth.checks.speed import MAX_RUNS, hardware_type, judge, peer_medians, settled, wanted_again
from slurm_gpuhealth.checks.trend import WEEK, trends
from slurm_gpuhealth.config.settings import Speed
from slurm_gpuhealth.model.findings import Basis, Remedy, Status
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.load import WHOLE_NODE, References
from slurm_gpuhealth.model.readings import GpuReading, Pcie
from slurm_gpuhealth.sim.models import MODELS

BF16, MEMORY, PINNED, PAGEABLE = "probe.bf16", "probe.memory", "probe.h2d_pinned", "probe.h2d_pageable"
ALL_REDUCE = "probe.all_reduce"
NOTHING = References({}, ())


def gpu(number, name="NVIDIA H100 80GB HBM3", power_limit=700, **more):
    return GpuReading(
        Gpu(number, f"GPU-{number}", f"0000:0{number}:00.0", name=name), {}, power_limit=power_limit, **more
    )


def node(count=4, **more):
    return [gpu(number, **more) for number in range(count)]


def run(*values, metric=BF16):
    return {metric: {f"GPU-{number}": value for number, value in enumerate(values)}}


def weekly(*runs):
    return [(week * WEEK, speeds) for week, speeds in enumerate(runs)]


def examine(*results, gpus=None, peers=None, past=()):
    """The verdicts by GPU number, and the runs it took. The last result repeats as often as it is asked for."""
    gpus = gpus or node(len(next(iter(results[0].values()))))
    given, runs = (gpus, References(peers or {}, weekly(*past)), Speed()), [results[0]]
    while wanted_again(runs, *given):
        runs.append(results[min(len(runs), len(results) - 1)])
    return {found.gpu and found.gpu.number: str(found.status) for found in judge(runs, *given)}, len(runs)


def verdicts(*results, **given):
    return examine(*results, **given)[0]


@pytest.mark.parametrize(
    ("speeds", "verdict", "runs"),
    [
        ([955], None, 1),
        ([945], "warning", 2),
        ([905], "warning", 2),
        ([895], "failure", 4),
        ([800], "failure", 2),
        ([0], "failure", 2),
        ([500, 1000], None, 3),
        ([880, 1000, 880], "failure", 5),
        ([880, 910], "warning", 3),
        ([940, 955, 940], "warning", 3),
    ],
)
def test_five_and_ten_per_cent_once_repeats_confirm_them(speeds, verdict, runs):
    assert examine(*(run(speed, 1000, 1000, 1000) for speed in speeds)) == ({0: verdict} if verdict else {}, runs)


def test_one_finding_leads_with_the_worst_metric():
    speeds = run(571, 664, 664, 664) | run(2650, 3000, 3000, 3000, metric=MEMORY)
    (found,) = judge([speeds] * 2, node(), References({BF16: 660}, ()), Speed())
    assert found.headline == "slow gpu0 BF16 is 14% below the other GPUs (571 and 664 TFLOP/s)"
    assert (found.check, found.remedy, found.basis) == ("speed", Remedy.RETEST, Basis.CIRCUMSTANTIAL)
    assert found.related == (BF16, MEMORY)


@pytest.mark.parametrize("repeats", [[], [{}], [run(math.nan, 660, 660, 660)]])
def test_a_failing_figure_without_a_repeat_is_unknown(repeats):
    (found,) = judge([run(500, 660, 660, 660), *repeats], node(), NOTHING, Speed())
    assert found.status is Status.UNKNOWN


def test_only_the_doubtful_metric_is_wanted_again():
    first = run(500, 660, 660, 660) | run(3000, 3000, 3000, 3000, metric=MEMORY)
    assert wanted_again([first], node(), NOTHING, Speed()) == {BF16}
    assert settled([first, run(520, math.nan)]) == first | run(510, 660, 660, 660)


def test_half_the_gpus_slow():
    assert verdicts(run(*[560] * 4, *[660] * 4)) == dict.fromkeys(range(4), "failure")


def test_all_gpus_slow_takes_peers_a_past_or_the_datasheet():
    everything = {0: "failure", 1: "failure"}
    assert verdicts(run(560, 560)) == {}
    assert verdicts(run(560, 560), peers={BF16: 660}) == everything
    assert verdicts(run(560, 560), past=[run(660, 660)]) == everything
    assert verdicts(run(300, 300)) == everything


def test_one_fast_sibling_fails_nobody_whom_peers_clear():
    assert verdicts(run(640, 720)) == {0: "failure"}
    assert verdicts(run(640, 720), peers={BF16: 660}) == {0: "warning"}


def test_models_are_not_compared_with_each_other():
    gpus = [gpu(0), gpu(1), gpu(2, "NVIDIA L40S"), gpu(3, "NVIDIA L40S")]
    assert verdicts(run(660, 660, 230, 190), gpus=gpus, peers={BF16: 445}) == {3: "failure"}


def test_a_replaced_gpu_has_no_past():
    assert verdicts(run(560), past=[{BF16: {"GPU-old": 700}}]) == {}


def test_the_baseline_does_not_follow_a_slide():
    assert verdicts(run(580), past=[run(660 - week) for week in range(60)]) == {0: "failure"}


def test_a_slot_fails_only_against_its_own_past():
    shared = run(26, 52, 52, 52, metric=PINNED)
    assert verdicts(shared, peers={PINNED: 52}) == {0: "warning"}
    assert examine(shared, peers={PINNED: 52}, past=[shared] * 5) == ({}, 1)
    assert verdicts(shared, past=[run(52, 52, 52, 52, metric=PINNED)]) == {0: "failure"}


def test_a_narrow_slot_is_not_compared_with_wide_ones():
    gpus = [gpu(number, pcie=Pcie(width, width, 5)) for number, width in enumerate((8, 16, 16))]
    assert verdicts(run(26, 52, 52, metric=PINNED), gpus=gpus, peers={PINNED: 52}) == {}


@pytest.mark.parametrize(("speed", "expected"), [(8.5, {}), (1, {0: "warning"})])
def test_pageable_copies_never_fail(speed, expected):
    assert verdicts(run(speed, 10, metric=PAGEABLE), past=[run(10, 10, metric=PAGEABLE)]) == expected


def test_all_reduce_fails_against_peers_only_where_the_wiring_is_fixed():
    slow, cards = {ALL_REDUCE: {WHOLE_NODE: 200}}, node(name="NVIDIA L40S")
    assert verdicts(slow, gpus=node(), peers={ALL_REDUCE: 400}) == {None: "failure"}
    assert verdicts(slow, gpus=cards, peers={ALL_REDUCE: 400}) == {None: "warning"}
    assert verdicts(slow, gpus=cards, past=[{ALL_REDUCE: {WHOLE_NODE: 400}}]) == {None: "failure"}


def test_peers_are_at_least_two_nodes_with_one_vote_each():
    assert peer_medians([run(660, 660), run(0, math.nan)]) == {}
    assert peer_medians([run(660), run(900)]) == {BF16: 660}
    assert peer_medians([run(*[100] * 8), run(650), run(660)]) == {BF16: 650}


def test_hardware_type():
    assert hardware_type([*node(7), gpu(7, power_limit=400)]) == "8 x NVIDIA H100 80GB HBM3, 700 W"
    assert hardware_type([gpu(0, "Tesla T4", None), gpu(1, "NVIDIA L4", 72)]) == "1 x NVIDIA L4, 72 W + 1 x Tesla T4"


@pytest.mark.parametrize("name", [name for name, _, _ in MODELS.values()])
def test_each_simulated_model_has_a_datasheet(name):
    assert datasheet.backstop(gpu(0, name), MEMORY)


@pytest.mark.parametrize(
    "excused",
    [
        gpu(0, power_limit=350),
        gpu(0, power_limit=None),
        gpu(0, mig_enabled=True),
        gpu(0, "NVIDIA H100"),
        gpu(0, "Tesla T4"),
    ],
)
def test_the_backstop_does_not_guess(excused):
    assert verdicts(run(120), gpus=[excused]) == {}


def trend(*speeds, gpus=None):
    return [found.headline for found in trends(weekly(*map(run, speeds)), gpus or node(1), Speed())]


def test_a_slide_is_a_trend():
    assert trend(*(660 * 0.99**week for week in range(13))) == [
        "trend gpu0 BF16 has dropped 11% in 12 weeks (from 660 to 585 TFLOP/s)"
    ]


@pytest.mark.parametrize("odd", range(13))
@pytest.mark.parametrize("factor", [0.5, 1.5])
def test_one_odd_run_neither_makes_nor_hides_a_trend(odd, factor):
    assert not trend(*(660 * (factor if week == odd else 1) for week in range(13)))
    assert trend(*(660 * 0.99**week * (factor if week == odd else 1) for week in range(13)))


def test_what_is_no_trend():
    sliding = [660 * 0.99**week for week in range(13)]
    assert not trend() and not trend(*sliding[::3]) and not trend(*reversed(sliding))
    assert not trend(*(660 - week for week in range(26)))
    assert not trend(*sliding, gpus=[gpu(1)])
    assert not trends([(hour * 3600, run(speed)) for hour, speed in enumerate(sliding)], node(1), Speed())


ANY = st.floats(500, 700) | st.floats(-1, 1e9) | st.sampled_from([0, math.nan, math.inf])
METRIC = st.sampled_from([BF16, MEMORY, PINNED, PAGEABLE, ALL_REDUCE, "unheard.of"])
SPEEDS = st.dictionaries(
    METRIC, st.dictionaries(st.sampled_from(["GPU-0", "GPU-1", "GPU-2", "GPU-9", WHOLE_NODE]), ANY)
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(SPEEDS, max_size=6), st.dictionaries(METRIC, ANY), st.lists(SPEEDS, max_size=8))
def test_any_figures_give_well_formed_findings(runs, peers, past):
    given = (node(3), References(peers, weekly(*past)), Speed())
    findings = judge(runs, *given) + trends(weekly(*past), node(3), Speed())
    assert len({found.key for found in findings}) == len(findings)
    assert not any(word in found.summary for found in findings for word in (";", "nan", "inf"))
    assert len(runs) < MAX_RUNS or not wanted_again(runs, *given)
    assert {found.status for found in judge(runs[:1], *given)} <= {Status.UNKNOWN}


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.floats(540, 700), min_size=4, max_size=4), min_size=1, max_size=5))
def test_the_figure_that_is_shown_bears_out_the_verdict(values):
    runs = [run(*each) for each in values]
    shown = settled(runs)[BF16]
    for found in judge(runs, node(), NOTHING, Speed()):
        siblings = sorted(value for uuid, value in shown.items() if uuid != found.gpu.uuid)
        assert shown[found.gpu.uuid] < siblings[1] * (0.95 if found.status is Status.WARNING else 0.9)


def test_the_benchmark_meets_its_target_with_only_siblings():
    rng, context = Random(1), slow_gpus.Setting(slow_gpus.ONE)
    assert slow_gpus.caught(rng, context, 1000) >= 930
    assert slow_gpus.healthy(rng, context, 10_000)[0].count(Status.FAILURE) <= 1


@pytest.mark.parametrize("table", ["counts", "rates", "trends"])
def test_the_benchmark_prints_its_tables(table, capsys):
    slow_gpus.main([table, "--scale", "0.002"])
    assert "\n| 8 | 7 | " in capsys.readouterr().out
