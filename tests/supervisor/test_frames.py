"""Frames survive the trip, and nothing that arrives on the socket can fell the supervisor process."""

import functools
import math
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, Phase, example, given, settings, strategies as st
from msgspec import inspect
from support import sized

from bulkheads import Child, Supervisor
from bulkheads.protocols import control_frames, frames, runs
from bulkheads.protocols.envelope import Envelope, Headers
from bulkheads.protocols.spec_codec import decode_spec, encode_spec
from bulkheads.protocols.specs import Settings
from bulkheads.supervisor.core import Core
from bulkheads.supervisor.journal.writer import Journal

repeatable = settings(
    deadline=None,
    derandomize=True,
    database=None,
    max_examples=sized(50, 150),
    suppress_health_check=list(HealthCheck),
)
# Each example opens a journal, so shrinking would outlast the test's time limit.
unshrunk = settings(repeatable, phases=[Phase.explicit, Phase.generate])

HANDLE = "0123456789ab"
WALL = 1.8e9
TREE = Supervisor("root", [Child("a", "m:A", subscribe=["news"]), Child("b", "m:B", durable=False)])
SPECS = [encode_spec(Child("c", "m:C")), encode_spec(Supervisor("s")), encode_spec(TREE.children[0])]

# Mostly names and numbers that the node knows, or nearly every frame would be turned away at the door.
WORDS = st.sampled_from(["", "a", "a", "b", "c", "root", "news", "m1", "m2", "m3", HANDLE]) | st.text(
    max_size=3
)


@functools.cache
def any_of(annotation):
    """Every value that the parser accepts for this type, so that new frames and fields are covered too."""
    return _strategy(inspect.type_info(annotation))


def _runs(fields):
    fitting = {
        "stem": st.sampled_from([HANDLE + "000000", "m" * 18]),
        "first": st.sampled_from([0, 1, 254]),
        "count": st.just(2),
        "payload_bytes": st.integers(0, 2),
        "body": st.just(msgspec.msgpack.encode([[b"\xc0", b""], [WALL, 0.0]])) | st.binary(min_size=2),
    }
    return st.builds(runs.Run, **fields | fitting)


def _strategy(info):
    match info:
        case inspect.StructType():
            fields = {field.name: (field, _strategy(field.type)) for field in info.fields}
            return st.fixed_dictionaries(
                {name: values for name, (field, values) in fields.items() if field.required},
                optional={name: values for name, (field, values) in fields.items() if not field.required},
            ).map(lambda given: info.cls(**given))
        case inspect.DataclassType(cls=runs.Run):
            return _runs({field.name: _strategy(field.type) for field in info.fields})
        case inspect.UnionType():
            return st.one_of(*map(_strategy, info.types))
        case inspect.IntType():
            low, high = -(2**63) if info.ge is None else info.ge, 2**64 - 1 if info.le is None else info.le
            return st.integers(max(low, 0), min(high, 3)) | st.integers(low, high) | st.just(high)
        case inspect.FloatType() if info.ge is None and info.le is None:
            return st.sampled_from([0.0, 0.001, WALL + 1]) | st.floats()
        case inspect.FloatType():
            return st.floats(info.ge, info.le)
        case inspect.StrType():
            return st.from_regex(info.pattern) if info.pattern else WORDS
        case inspect.BytesType():
            return st.sampled_from(SPECS) | st.binary(max_size=4)
        case inspect.BoolType():
            return st.booleans()
        case inspect.NoneType() | inspect.AnyType():
            return st.none()
        case inspect.LiteralType():
            return st.sampled_from(info.values)
        case inspect.ListType():
            return st.lists(_strategy(info.item_type), max_size=3)
        case inspect.VarTupleType():
            return st.lists(_strategy(info.item_type), max_size=2).map(tuple)
        case inspect.TupleType():
            return st.tuples(*map(_strategy, info.item_types))
        case inspect.DictType():
            return st.dictionaries(_strategy(info.key_type), _strategy(info.value_type), max_size=2)
    raise NotImplementedError(info)


@pytest.mark.parametrize(
    ("annotation", "unpack"),
    [
        (frames.ToNode, frames.unpack_for_node),
        (frames.ToHandle, frames.unpack_for_handle),
        (frames.ToActor, frames.unpack_for_actor),
    ],
    ids=["node", "handle", "actor"],
)
@repeatable
@given(data=st.data())
def test_a_frame_arrives_as_it_was_sent(annotation, unpack, data):
    frame = data.draw(any_of(annotation))
    assert repr(unpack(frames.pack(frame))) == repr(frame)  # not `==`, because of NaN


@st.composite
def mutated_frames(draw):
    data = bytearray(frames.pack(draw(any_of(frames.ToNode))))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


@repeatable
@given(st.binary() | mutated_frames())
@example(b"\x92\xa3Bye" + b"\x91" * 100_000)
@example(b"\x92\xa6Forget\xa2\xff\xfe")
@example(b"\x92\xa5Await\xdd\xff\xff\xff\xff")
def test_any_bytes_give_a_frame_or_none(data):
    frame = frames.unpack_for_node(data)
    assert frame is None or isinstance(frame, frames.ToNode)


@repeatable
@given(any_of(frames.ToNode), st.data())
def test_a_frame_that_is_cut_short_is_malformed(frame, data):
    whole = frames.pack(frame)
    assert frames.unpack_for_node(whole[: data.draw(st.integers(0, len(whole) - 1))]) is None


class BusyNode:
    """A core whose actors are up and hold mail."""

    def __init__(self, path):
        self.path = path
        self.now = 0.0
        self._open(recovering=False)
        mail = [Envelope(f"m{n}", HANDLE, to, "k", b"\xc0", "t", "", WALL) for n, to in enumerate("aab", 1)]
        self.turn((HANDLE, frames.SendBatch(1, mail)))
        self.actors = {process.box.name: process for process in self.core.messages.processes.all()}
        assert all(self.actors[name].holds_mail for name in "ab")

    def _open(self, *, recovering):
        self.journal, saved = Journal.open(self.path, Settings())
        root, clock = decode_spec(encode_spec(TREE)), {"now": self.now, "wall": WALL + self.now}
        self.core = Core(
            root, Settings(), self.journal, saved, recovering=recovering, open_files=4096, **clock
        )
        self.turn(notes=[control_frames.Loaded()])
        for _ in TREE.children:
            starting = [process.id for process in self.core.messages.processes.all() if not process.ready]
            self.turn(
                *((name, frame) for name in starting for frame in (frames.Connected(), frames.Ready({}, {})))
            )

    def turn(self, *heard, notes=(), after_s=0.0):
        self.now += after_s
        parsed = [(identity, frames.unpack_for_node(frames.pack(frame))) for identity, frame in heard]
        self.core.run_tick(self.now, WALL + self.now, parsed, notes)
        for _, frame in self.core.tick.frames:
            frames.pack(frame)
        assert 0 <= self.core.wait_s() < 60
        assert self.journal.error is None

    def carry_on(self):
        """What a frame has left behind must not fell a later turn, or every later supervisor process."""
        self.turn(after_s=2)
        self.turn(notes=[control_frames.Exited(p.id, -9, 3) for p in self.core.messages.processes.all()])
        self.journal.tidy(WALL + self.now, force=True)
        self.journal.close()
        self._open(recovering=True)
        self.turn(after_s=2)


@pytest.fixture(scope="module")
def busy_node():
    folders = []

    def make():
        close()
        folder = tempfile.TemporaryDirectory()
        folders.append((folder, node := BusyNode(Path(folder.name, "journal.db"))))
        return node

    def close():
        while folders:
            folder, node = folders.pop()
            node.journal.close()
            folder.cleanup()

    yield make
    close()


@unshrunk
@given(
    st.lists(any_of(frames.ToNode) | any_of(frames.Ask) | any_of(frames.SendBatch), min_size=1, max_size=5)
)
@pytest.mark.slow
def test_no_frame_from_a_handle_fells_the_core(busy_node, heard):
    node, number = busy_node(), 1
    for frame in heard:
        if isinstance(frame, frames.SendBatch) and frame.number < 4:
            frame = msgspec.structs.replace(frame, number=(number := number + 1))
        node.turn((HANDLE + frames.SENDING, frame))
    node.carry_on()


def post(number=2, **fields):
    envelope = Envelope("new", HANDLE, "a", "k", b"\xc0", "t", "", WALL)
    return frames.SendBatch(number, [msgspec.structs.replace(envelope, **fields)])


EDGES = {
    "huge_attempt": [post(recipient="nobody", attempt=2**64 - 1)],
    "huge_post_number": [frames.Hello(frames.PROTOCOL, 2**64 - 2), post(2**64 - 1)],
    "claimed_serial": [post(recipient="b", serial=2**64 - 1), frames.Ask(1, frames.Cancel("new"))],
    "reload_of_junk": [frames.Ask(1, frames.Reload(b"\x01"))],
    "tiny_period": [post(headers=Headers(every_s=1e-300))],
    "negative_period": [post(headers=Headers(every_s=-1.0))],
    "nan_period": [post(headers=Headers(every_s=math.nan))],
    "nan_expiry": [post(headers=Headers(expires_at=math.nan))],
    "id_in_use": [post(id="m2", recipient="b"), frames.Ask(1, frames.Cancel("m2"))],
    "answers_another": [post(headers=Headers(answers="m2")), frames.Ask(1, frames.Cancel("m2"))],
    "answers_nothing": [post(headers=Headers(answers="m9", published=True)), frames.Await(["new", "m9"])],
}


@pytest.mark.timeout(20)
@pytest.mark.parametrize("heard", EDGES.values(), ids=EDGES)
def test_no_edge_value_from_a_handle_fells_the_core(busy_node, heard):
    node = busy_node()
    for frame in heard:
        node.turn((HANDLE + frames.SENDING, frame))
    node.carry_on()


# Drawn freely, results would seldom fit what the process holds.
fitting_results = st.builds(
    lambda results, duration_s, setback: msgspec.structs.replace(
        results, durations_s=[duration_s], replies={}, failures=setback, returned_from=None, consumer=0
    ),
    any_of(frames.Results),
    st.floats(),
    st.dictionaries(st.just(0), any_of(frames.AttemptFailure)),
)
from_actors = st.tuples(st.sampled_from("ab"), any_of(frames.ToNode) | any_of(frames.Ask) | fitting_results)


@unshrunk
@given(st.lists(from_actors, min_size=1, max_size=5))
@pytest.mark.slow
def test_no_frame_from_an_actor_fells_the_core(busy_node, heard):
    node = busy_node()
    for name, frame in heard:
        node.turn((node.actors[name].id, frame))
    node.carry_on()


@pytest.mark.parametrize(
    ("identity", "frame"),
    [(HANDLE, None), (HANDLE, frames.Connected()), ("unknown", frames.Hello(frames.PROTOCOL))],
    ids=["unreadable", "wrong_role", "wrong_identity"],
)
def test_a_malformed_frame_is_counted(busy_node, identity, frame):
    core = busy_node().core
    core.run_tick(0, WALL, [(identity, frame)])
    assert core.malformed_frames == 1
