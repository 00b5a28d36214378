import time

from slurm_gpuhealth.fleet.dry_run import would_drain
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.policy.dry_run import FAULT_GONE, WOULD_DRAIN, Effect, Spell, going_live, replayed, spells

SURE = "gpuhc: xid79 gpu3 fell off the bus; needs reboot"
DOUBT = "gpuhc: ib mlx5_0/1 is down (circumstantial); needs retest"
HOUR = 3600


def fleet(names, **states):
    idle = {name: NodeState(name, frozenset({"IDLE"}), gpus=8, partitions=("gpu",)) for name in names}
    return idle | {name: idle[name]._replace(flags=frozenset({"DRAIN"}), reason=why) for name, why in states.items()}


def drained_at(*some):
    return [spell.drained for spell in replayed(some, fleet("abcdef").values(), lambda name: 1)]


def test_a_spell_ends_when_its_fault_is_gone_or_the_node_really_drains():
    begins = ("dry-run", WOULD_DRAIN + SURE)
    events = [(1, *begins), (2, "dry-run", FAULT_GONE), (3, *begins), (4, *begins), (5, "drain", SURE), (6, *begins)]
    events.append((7, "dry-run", "would refuse job 1"))
    assert [(spell.start, spell.end) for spell in spells("a", events, 9)] == [(1, 2), (3, 5), (6, 9)]
    assert spells("a", events, None)[-1].end == 7


def test_a_held_back_node_takes_the_next_free_place_and_a_conclusive_fault_needs_none():
    first = Spell("a", ((1, DOUBT),), 10)
    assert drained_at(first, Spell("b", ((2, DOUBT),), 20), Spell("c", ((3, DOUBT),), 15)) == [1, 10, None]
    assert drained_at(first, Spell("b", ((2, SURE),), 5), Spell("c", ((3, DOUBT), (4, SURE)), 5)) == [1, 2, 4]
    assert drained_at(Spell("a", ((1, DOUBT), (5, SURE)), 10), Spell("b", ((2, DOUBT),), 20)) == [1, 5]


def test_going_live_counts_the_drains_that_slurm_has_now():
    nodes = fleet("abcdef", a=DOUBT, b="replacing a fan")
    found = going_live({"b": SURE, "c": DOUBT, "d": DOUBT, "e": SURE}, nodes, lambda name: 2)
    effects = {name: forecast.effect for name, forecast in found.items()}
    assert effects == {"b": Effect.ALREADY_OUT, "c": Effect.DRAINS, "d": Effect.HELD_BACK, "e": Effect.DRAINS}


def test_going_live_keeps_the_last_node_of_a_partition():
    found = going_live({"a": DOUBT, "b": SURE}, fleet("ab"), lambda name: 5)
    assert found["a"].effect is Effect.HELD_BACK and "keeps the last node" in found["a"].detail


def test_only_the_hours_and_jobs_of_the_period_count():
    spell = Spell("a", ((HOUR, SURE),), 10 * HOUR, drained=HOUR)
    jobs = [{"id": n, "gpus": "xy", "started": n * HOUR, "ended": (n + 2) * HOUR} for n in (0, 2, 5, 11)]
    faults = [{"time": HOUR, "jobs": [{"id": 0}]}]
    whole, late = (would_drain([spell], since, 8, faults, jobs) for since in (0, 4 * HOUR))
    assert (whole.gpu_hours_out, whole.jobs_hit, whole.jobs_kept_off, whole.job_gpu_hours) == (72, [0], [2, 5], 8)
    assert (late.gpu_hours_out, late.jobs_hit, late.jobs_kept_off, late.job_gpu_hours) == (48, [], [5], 4)


def test_ten_thousand_nodes_that_all_fail_take_seconds():
    nodes, began = fleet([f"n{n:05}" for n in range(10_000)]), time.process_time()
    all_spells = [Spell(name, ((n, DOUBT),), 20_000 + n) for n, name in enumerate(nodes)]
    drained = [spell.drained for spell in replayed(all_spells, nodes.values(), lambda name: "10%")]
    assert drained == [*range(1000), *range(20_000, 29_000)]
    found = going_live(dict.fromkeys(nodes, DOUBT), nodes, lambda name: "50%")
    assert sum(forecast.effect is Effect.DRAINS for forecast in found.values()) == 5000
    assert time.process_time() - began < 30
