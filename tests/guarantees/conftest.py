import pytest
from support.actors.faults import empty_node, empty_stage

node = pytest.fixture(empty_node, scope="module", name="node")

stage = pytest.fixture(empty_stage, name="stage")
