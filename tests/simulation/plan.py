"""Random trees, and the jobs that their actors are given."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from bulkheads.protocols.envelope import Envelope, Headers, derived_id
from bulkheads.protocols.frames import pack
from bulkheads.protocols.specs import Child, Supervisor

HANDLER_TIMEOUT_S = 1.0
HEARTBEAT_TIMEOUT_S = 0.4
TOPIC = "news"
ADDED = ("added1", "added2")
HELPER = "helper"
KEYS = "xyz"
JOB_KINDS = ("work", "bulk")
"""Notices from the node have other kinds."""

_ENDINGS = {"slow": 3, "gil": 0.5, "reject": 2, "retry": 2, "retry_free": 2, "stop": 0.5}
_CRASHES = {"raise": 2, "segfault": 2, "hang": 0.3, "hang_with_gil": 0.3}
_DEEDS = {"send": 25, "publish": 4, "call": 6, "forward": 5, "step": 4, "spawn": 1, "helper": 1, "watch": 1}
_OPTIONS = {"delay": 4, "ttl": 4, "key": 5, "notify": 2, "batch": 20, "rate_key": 15}


@dataclass(eq=False)
class Job:
    """What one message asks of its handler. The payload is the job's number."""

    number: int
    recipient: str
    priority: int
    ending: str
    always: bool
    """Every attempt ends that way. Otherwise about half succeed."""
    deed: str
    option: str
    depth: int
    life: int
    """Which supervisor process was running when it was made."""
    stream: str | None = None
    """The sender, if order is promised."""
    cause: Run | None = None
    """The run whose output this is."""
    answers: Job | None = None
    envelope: Envelope | None = None
    accepted: bool = False
    cancelled: bool = False
    revivals: int = 0
    heard: bool = False
    stepped: set[str] = field(default_factory=set)
    runs: dict[str, list[Run]] = field(default_factory=lambda: defaultdict(list))
    """By actor, since each subscriber gets a copy."""

    def __repr__(self):
        about = f"{self.deed}, {self.ending}, {self.option}"
        return f"job {self.number} to {self.recipient} ({about})"


@dataclass(eq=False)
class Run:
    """One run of a handler. Its reply is its number, and it adds that to the actor's state."""

    number: int
    job: Job
    actor: str
    life: int
    output: list[Job] = field(default_factory=list)
    succeeded: bool = False
    guilty: bool = False
    """It may cost the message an attempt."""
    was_held_up: bool = False
    """So it may be overdue, though it does not hang."""

    def __repr__(self):
        return f"run {self.number} of {self.job} in {self.actor}"


def has_order(spec):
    return spec.replicas == 1 and (spec.keyed or spec.concurrency == 1)


class Plan:
    """Each seed leaves out some kinds of trouble, so that what remains goes deeper."""

    def __init__(self, world):
        self._world = world
        self.specs = {}
        """By address, so a keyed child's is here for each key too."""
        self.unused_processes = Counter()
        """By key, those that ended before any message. Its mail may pay for them. "name/" is any key."""
        self.jobs = []
        self.runs = []
        self.life = 0
        self._supervisors = 0
        self.tree = self._supervisor(0)
        self.declared = [name for name in self.specs if "/" not in name]
        self.supervisors = [spec.name for spec in self.tree.walk() if isinstance(spec, Supervisor)]
        for name in (*ADDED, HELPER):
            self._child(name)
        self._endings = {"quick": 100} | self.some(_ENDINGS) | self.some(_CRASHES)
        self._deeds = {"nothing": 60} | self.some(_DEEDS)
        self._options = {"plain": 80} | self.some(_OPTIONS)

    def some(self, weights):
        return {name: weight for name, weight in weights.items() if self._world.chance(0.65)}

    def _supervisor(self, depth):
        world, name = self._world, f"s{self._supervisors}"
        self._supervisors += 1
        children = [
            self._supervisor(depth + 1)
            if depth < 2 and world.chance(0.2)
            else self._child(f"a{len(self.specs)}")
            for _ in range(world.random.randint(1, 3))
        ]
        return Supervisor(
            name,
            children,
            strategy=world.pick({"one_for_one": 2, "one_for_all": 1, "rest_for_one": 1}),
            max_restarts=world.pick({None: 4, 3: 1, 1: depth}),
            backoff_s=world.pick({0: 1, 0.05: 2}),
            max_backoff_s=0.5,
            restart=world.pick({"permanent": 6, "transient": depth, "temporary": depth}),
        )

    def _child(self, name):
        pick = self._world.pick
        if name != HELPER and self._world.chance(0.25):
            shape = {
                "keyed": True,
                "max_live": pick({1: 1, 2: 2, 3: 1}),
                "idle_s": pick({0: 1, 0.1: 1, 9: 1}),
            }
        else:
            shape = {
                "replicas": pick({1: 4, 2: 1, 3: 0.5}),
                "subscribe": pick({(): 2, (TOPIC,): 1, ("system.crashed",): 0.2}),
            }
        rates = {"rate_limit": pick({None: 8, 10: 1}), "key_rate_limit": pick({None: 8, 3: 1})}
        self.specs[name] = spec = Child(
            name,
            "simulated:Actor",
            **shape,
            concurrency=pick({1: 3, 2: 1, 5: 1}),
            **rates,
            **({"rate_period_s": 0.1} if any(rates.values()) else {}),
            restart=pick({"permanent": 8, "transient": 1, "temporary": 1}),
            max_attempts=pick({1: 1, 2: 1, 3: 3}),
            retry_backoff_s=pick({0: 1, 0.02: 2}),
            mailbox_size=pick({2: 1, 8: 1, 1000: 3}),
            durable=pick({True: 4, False: 1}),
            handler_timeout_s=HANDLER_TIMEOUT_S,
            heartbeat_timeout_s=HEARTBEAT_TIMEOUT_S,
            start_timeout_s=1,
            shutdown_s=pick({0: 1, 0.1: 2, 2: 1}),
        )
        self.specs |= {f"{name}/{key}": spec for key in KEYS if spec.keyed}
        return spec

    def any_child(self):
        return self._world.pick(dict.fromkeys(self.declared, 10) | dict.fromkeys((*ADDED, "nobody"), 1))

    def any_name(self):
        name = self.any_child()
        is_keyed = name in self.specs and self.specs[name].keyed
        return f"{name}/{self._world.random.choice(KEYS)}" if is_keyed else name

    def rearranged(self, spec):
        """The same children, in another order, with other strategies and sizes of pool."""
        world = self._world
        if isinstance(spec, Child):
            if spec.keyed or spec.replicas > 1:
                spec = replace(spec, concurrency=world.pick({spec.concurrency: 2, 1: 1, 3: 1}))
            return replace(spec, replicas=world.random.randint(2, 4)) if spec.replicas > 1 else spec
        children = world.random.sample(
            [self.rearranged(child) for child in spec.children], len(spec.children)
        )
        return replace(spec, children=children, strategy=world.pick({spec.strategy: 1, "one_for_one": 1}))

    def new_job(self, recipient, depth=0, *, plain=False):
        """A job with its envelope, which lacks an id and a sender unless it has a key."""
        world = self._world
        job = Job(
            number=len(self.jobs),
            recipient=recipient,
            priority=world.pick({0: 1, 1: 12, 2: 1, 3: 1}),
            ending=world.pick(self._endings),
            always=world.chance(0.4),
            deed=world.pick(self._deeds) if depth < 3 else "nothing",
            option="plain" if plain else world.pick(self._options),
            depth=depth,
            life=self.life,
        )
        self.jobs.append(job)
        envelope = job.envelope = Envelope(
            "", "", recipient, "work", pack(job.number), "", "", world.wall, job.priority
        )
        headers = Headers(published=recipient == TOPIC)
        match job.option:
            case "delay":
                headers.due_at = world.wall + world.random.uniform(0, 0.5)
            case "ttl":
                headers.expires_at = world.wall + world.random.uniform(0, 0.3)
            case "key":
                headers.keyed, envelope.id = True, derived_id(recipient, str(job.number))
            case "rate_key":
                headers.rate_key = world.random.choice("pq")
            case "batch":
                envelope.kind = "bulk"
                if "segfault" in self._endings and world.chance(0.15):  # or few batches would ever crash
                    job.ending, job.always = "segfault", True
            case "notify" if not headers.published:
                headers.notify = self.any_name(), "result"
        envelope.headers = None if headers == Headers() and "/" not in recipient else headers
        return job

    def new_run(self, job, actor):
        self.runs.append(run := Run(len(self.runs), job, actor, self.life))
        job.runs[actor].append(run)
        return run
