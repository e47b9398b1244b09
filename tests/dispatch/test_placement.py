import os
from unittest.mock import patch

import pytest

from launcher.dispatch.link import Outcome, root_cause
from launcher.dispatch.placement import Node, is_worker, locate_node
from launcher.errors import LaunchError


def environment(text):
    return patch.dict(os.environ, dict(pair.split("=") for pair in text.split()), clear=True)


@pytest.mark.parametrize(
    ("variables", "nodes", "expected"),
    [
        ("MASTER_ADDR=head MASTER_PORT=1", 1, Node(0, 1, "127.0.0.1", 0)),
        ("NODE_RANK=1 MASTER_ADDR=head", 2, Node(1, 2, "head", 29500)),
        ("PET_NODE_RANK=2 PET_NNODES=3 PET_MASTER_ADDR=h PET_MASTER_PORT=7", 1, Node(2, 3, "h", 7)),
        ("RANK=3 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=7", 1, Node(3, 4, "head", 7)),
        ("SLURM_JOB_ID=5 SLURM_JOB_NUM_NODES=1", 2, Node()),
    ],
)
def test_the_usual_settings_place_a_node(variables, nodes, expected):
    with environment(variables):
        assert not is_worker()
        assert locate_node(nodes) == expected


@pytest.mark.parametrize(
    "variables", ["", "NODE_RANK=0", "NODE_RANK=2 MASTER_ADDR=h", "NODE_RANK=a"]
)
def test_a_node_that_cannot_be_placed_is_told_what_to_set(variables):
    with environment(variables), pytest.raises(LaunchError, match="NODE_RANK"):
        locate_node(2)


def test_a_broken_collective_is_not_blamed_for_the_failure_that_broke_it():
    broken, full = Outcome("crash", "Connection closed", time=1), Outcome("mistake", "full", time=2)
    assert root_cause([broken, full]) is full
    assert root_cause([Outcome("crash", "later", time=3), broken]) is broken
