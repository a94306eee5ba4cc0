"""`check` knows the plain names that a cluster's settings give to actors elsewhere."""

import pytest

from bulkheads import check

FILE = """
name = "app"
cluster = { node = "a", servers = "nats://127.0.0.1:4222", remote = ["far@b"], pools = ["pool"] }

[[children]]
name = "router"
actor = "bulkheads:Router"
args.rules = [{ kind = "a", to = "far" }, { kind = "b", to = "pool" }, { to = "lost" }]
"""


def test_remote_children_and_pools_are_not_doubted(tmp_path, caplog):
    pytest.importorskip("nats")
    (file := tmp_path / "bulkheads.toml").write_text(FILE)
    check(file)
    [warning] = caplog.messages
    assert "rule 3 names 'lost'" in warning
