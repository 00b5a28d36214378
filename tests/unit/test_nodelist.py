import pytest
from ClusterShell.NodeSet import NodeSet
from hypothesis import given
from hypothesis import strategies as st

from slurm_gpuhealth.config.nodelist import NodeList


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("node[08-10],head", ["node08", "node09", "node10", "head"]),
        ("n[9-10,3]", ["n9", "n10", "n3"]),
        ("r[1-2]n[01,03].ib", ["r1n01.ib", "r1n03.ib", "r2n01.ib", "r2n03.ib"]),
        ("a1, a2 a1", ["a1", "a2"]),
    ],
)
def test_expansion(text, names):
    assert NodeList(text).names() == names


def test_only_the_items_that_an_old_slurm_refuses_are_spelled_out_for_it():
    assert NodeList("n[1-9],r[1-2]n[3-4],head,g[1-2]-ib").for_slurm() == "n[1-9],r[1-2]n[3-4],head,g1-ib,g2-ib"


def test_padding_is_part_of_a_name():
    nodes = NodeList("node[01-12]")
    assert [name in nodes for name in ("node01", "node12", "node1", "node001", "node13")] == [True, True] + [False] * 3


def test_a_huge_range_is_matched_and_counted_without_being_expanded():
    nodes = NodeList("n[1-999999999999]")
    assert "n123456789" in nodes and nodes.size() == 999_999_999_999


@given(
    st.sets(st.tuples(st.sampled_from(["n", "gpu-a", "r1n", "r2n"]), st.integers(0, 120)), min_size=1), st.booleans()
)
def test_it_reads_what_clustershell_folds(members, padded):
    names = {f"{prefix}{number:0{3 if padded else 1}}" for prefix, number in members}
    nodes = NodeList(str(NodeSet.fromlist(names)))
    assert set(nodes.names()) == names
    assert all(name in nodes for name in names) and "n121" not in nodes


@given(st.text("n01[]-, ;", max_size=12))
def test_any_text_is_a_list_or_a_value_error(text):
    try:
        nodes = NodeList(text)
    except ValueError as error:
        assert str(error)
    else:
        assert nodes.size() > 10_000 or all(name in nodes for name in nodes.names())
