"""A child's counts leave the journal with it."""

from bulkheads.protocols.envelope import Envelope
from bulkheads.protocols.frames import pack
from bulkheads.protocols.specs import Settings
from bulkheads.supervisor.journal.schema import FILE_NAME, Completion
from bulkheads.supervisor.journal.writer import Journal

NOW = 1.8e9


def test_a_child_that_leaves_a_quiet_node_leaves_no_counts(tmp_path):
    journal, _ = Journal.open(tmp_path / FILE_NAME, Settings())
    envelope = Envelope("1" * 20, "sender", "helper", "work", pack(None), "1" * 20, "", NOW)
    assert journal.accept([envelope], {}, NOW)
    journal.end(Completion("helper", "handled", [envelope.serial], NOW, [0.0], {}))
    assert journal.commit(NOW)
    journal.tidy(NOW, force=True)
    assert journal.index.counts == {"helper": [1, 0]}

    journal.forget_child("helper")
    assert journal.commit(NOW)
    journal.tidy(NOW + 1)
    journal.close()

    journal, _ = Journal.open(tmp_path / FILE_NAME, Settings())
    journal.close()
    assert journal.index.counts == {}
