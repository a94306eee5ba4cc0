"""The promises. Some are checked as things happen, and the rest against the journal once all is quiet."""

from collections import defaultdict

from msgspec.msgpack import decode

from bulkheads.supervisor.journal import schema

from .plan import JOB_KINDS, TOPIC, has_order
from .world import require


class Referee:
    def __init__(self, world, plan):
        self._world, self._plan = world, plan
        self._shown = defaultdict(dict)
        """For each message, the runs whose reply, output or state anyone has seen."""
        self._always_listed = set(plan.declared)
        self._latest_wall = 0.0

    # As things happen

    def accepted(self, mail):
        for envelope in mail:
            self._plan.jobs[decode(envelope.payload)].accepted = True

    def _show(self, run, how):
        require(run.succeeded, "once", f"{run} failed, yet its {how} got out")
        # A handle sends again what a dead node did not confirm, and only the journal could know it.
        life = None if self._plan.specs[run.actor].durable else run.life
        shown = self._shown[run.job, run.actor, life]
        shown.setdefault(run, how)
        require(len(shown) == 1, "once", f"two runs of one message took effect: {shown}")

    def began(self, run, envelope, runners):
        job, spec = run.job, self._plan.specs[run.actor]
        runs = job.runs[run.actor]
        if job.cause:
            self._show(job.cause, "output")
        for other in runners:
            is_running = other.run and other.run.job is job and other.name == run.actor
            require(not is_running, "old_incarnation", f"{run} began while {other.id} was still on it")
        if spec.max_attempts == 1:
            # A key's outcome is forgotten if the node dies with the message in memory only.
            counted = [r for r in runs if spec.durable or job.option != "key" or r.life == run.life]
            require(len(counted) <= 1 + job.revivals, "at_most_once", f"{runs}, durable={spec.durable}")
        self._check_charges(job, run.actor, envelope.attempt - 1)
        due_at = envelope.headers.due_at if envelope.headers else 0
        require(due_at <= self._latest_wall, "delay", f"{run} began early")

    def _check_charges(self, job, actor, charged):
        unused = sum(self._plan.unused_processes[name] for name in {actor, actor.partition("/")[0] + "/"})
        guilty = sum(run.guilty for run in job.runs[actor]) + unused
        require(
            charged <= guilty, "culprit", f"{job} lost {charged} attempts in {actor}, and earned {guilty}"
        )

    def reached_step(self, run, is_stored):
        self._world.seen["step_replayed"] += is_stored
        must_be = run.actor in run.job.stepped and self._plan.specs[run.actor].durable
        require(is_stored or not must_be, "steps", f"{run} lacks a step that was stored")

    def heard(self, job, outcome):
        job.heard = True
        if outcome.failure:
            self._world.seen[f"call_{outcome.failure.reason}"] += 1
            return
        run = self._plan.runs[decode(outcome.reply)]
        answered = run.job
        while answered.answers and answered is not job:
            answered = answered.answers
        require(answered is job, "calls_end", f"the caller of {job} got the reply of {run}")
        self._world.seen["forwarded_reply"] += run.job is not job
        self._show(run, "reply")

    def saw_state(self, name, numbers):
        """A state lists the runs that made it, so it shows the order in which mail was handled."""
        last = {}
        for run in (self._plan.runs[number] for number in numbers):
            self._show(run, "state")
            job = run.job
            if job.stream and job.option not in ("delay", "rate_key") and not job.revivals:
                before = last.get(lane := (job.stream, job.priority), job)
                require(before.number <= job.number, "order", f"{name} handled {before} before {job}")
                last[lane] = job

    def killing(self, process, reason):
        self._world.seen[f"killed_{reason}"] += 1
        if reason in ("overdue", "stuck") and process and any(run.was_held_up for run in process.runs):
            return
        if process and reason not in ("shutdown", "cancel", "lingering", "dismissed"):
            require(process.sick, "healthy_killed", f"{process.spec.name} as {reason}, in {process.runs}")

    def after_turn(self, core):
        self._latest_wall = max(self._latest_wall, self._world.wall)
        self._world.seen["shelved"] += any(box.spilled() for box in core.messages.mailboxes.local)
        self._always_listed.intersection_update(core.messages.mailboxes.names)
        for box in core.messages.mailboxes.local:
            if box.spec.keyed:
                most = box.spec.max_live if box is box.child else 1
                require(
                    len(core.messages.processes.under(box)) <= most,
                    "max_live",
                    f"{box.name} has {len(core.messages.processes.under(box))} processes",
                )
        require(not core.malformed_frames, "protocol", "the core refused a frame that made sense")

    def reloaded(self, asked_at, processes):
        self._world.seen["reloaded"] += 1
        old = [process.name for process in processes if process.server.born_at < asked_at]
        require(not old, "reloaded", f"{old} still run the old code")

    def saw_stats(self, stats):
        if not stats["storage_error"]:
            ended = stats["handled"] + stats["dead"] + stats["cancelled"]
            require(stats["accepted"] == ended + stats["queued"], "accounts", stats)

    # Once all is quiet

    def check_tables(self, core, db):
        messages, children = core.messages, core.children
        left = {
            "pending": messages.pending._by_id,
            "runs": messages.pending.runs._closed,
            "cases": messages.pending._states,
            "held frames": core.tick.held_frames or core.tick.outcomes or core._later,
            "calendar": core.tick.wall_timers._live,
            "early posts": [sender.early for sender in core.ingress.senders.values() if sender.early],
            "helpers": children._owners or children._leaving,
            "mailboxes": [b.name for b in messages.mailboxes.local if b.size or b.blocked or b.retrying],
            "room": [b.name for b in messages.mailboxes.local if b._payload_bytes],
            "strays": [p.box.name for p in messages.processes.all() if not (p.slot or p.box.spec.keyed)],
            "keys": [
                b.name
                for b in messages.mailboxes.local
                if b is not b.child and b.durable and not messages.processes.under(b)
            ],
            "shared room": [b.name for b in messages.mailboxes.local if any(b.used)],
            "unfinished": core.journal.index.unfinished.pages,
            "progress": db.execute("SELECT * FROM progress").fetchall(),
            "steps": db.execute("SELECT id FROM steps WHERE id NOT IN (SELECT id FROM dead)").fetchall(),
        }
        require(not any(left.values()), "nothing_left", {name: rest for name, rest in left.items() if rest})
        (letters,) = db.execute("SELECT count(*) FROM dead").fetchone()
        require(
            letters == messages.dead_letters,
            "accounts",
            f"{letters} letters, {messages.dead_letters} counted",
        )

    def check_journal(self, core, db):
        plan = self._plan
        mail = {
            e.serial: e for (body,) in db.execute("SELECT body FROM mail") for e in schema.unpack_mail(body)
        }
        dead = self._read_dead_letters(db)
        stored, handled = defaultdict(list), defaultdict(list)
        for (body,) in db.execute("SELECT body FROM endings ORDER BY row"):
            for ending in schema.unpack_endings(body):
                for place, serial in enumerate(ending.serials):
                    require(serial in mail, "once", f"serial {serial} ended twice")
                    if (envelope := mail.pop(serial)).kind not in JOB_KINDS:
                        continue
                    job = plan.jobs[decode(envelope.payload)]
                    stored[job, envelope.recipient].append(ending)
                    self._check_ending(job, envelope, ending, dead)
                    if ending.durations_s:
                        handled[envelope.recipient].append(run := plan.runs[decode(ending.replies[place])])
                        self._show(run, "acknowledgement")
        require(not mail, "nothing_vanishes", f"{list(mail.values())} never ended")
        self._check_commits(core, handled)
        for job in plan.jobs:
            self._check_fate(job, stored, dead)

    def _read_dead_letters(self, db):
        dead = set()
        for reason, attempts, body in db.execute("SELECT reason, attempts, envelope FROM dead"):
            self._world.seen[f"dead_{reason}"] += 1
            if (envelope := schema.unpack_envelope(body)).kind not in JOB_KINDS:
                continue
            job, spec = self._plan.jobs[decode(envelope.payload)], self._plan.specs.get(envelope.recipient)
            dead.add((job, envelope.recipient))
            if reason in ("crashed", "timeout", "retries_exhausted"):
                require(attempts == spec.max_attempts, "culprit", f"{job} died after {attempts} attempts")
                self._check_charges(job, envelope.recipient, attempts)
            elif reason == "interrupted" and spec.max_attempts > 1:
                require(
                    len(job.runs[envelope.recipient]) >= 10, "culprit", f"{job} died of a few interruptions"
                )
            elif reason == "expired":
                require(envelope.headers.expires_at <= self._latest_wall, "delay", f"{job} expired early")
        return dead

    def _check_ending(self, job, envelope, ending, dead):
        self._world.seen[f"ended_{ending.state}"] += 1
        if job.cause:
            self._show(job.cause, "output")
        if ending.state == "dead" and not job.revivals:
            require((job, envelope.recipient) in dead, "nothing_vanishes", f"{job} has no dead letter")
        if ending.state == "cancelled" and not envelope.reply_to:
            require(_was_cancelled(job), "nothing_vanishes", f"nobody cancelled {job}")

    def _check_commits(self, core, handled):
        """For a durable actor, a run's acknowledgement, state and output stand or fall together."""
        for name, spec in self._plan.specs.items():
            box = core.messages.mailboxes.get(name)
            state = core.journal.state(name) if spec.durable else box and box.state
            self.saw_state(name, numbers := decode(state) if state else [])
            if spec.durable and has_order(spec):
                acknowledged = [run.number for run in handled[name]]
                require(numbers == acknowledged, "once", f"{name} holds {numbers}, and did {acknowledged}")
        for (_, name, life), shown in self._shown.items():
            for run, how in shown.items():
                require(life or run in handled[name], "once", f"the {how} of {run} got out uncommitted")
                for job in run.output:
                    job.accepted = True

    def _check_fate(self, job, stored, dead):
        plan, spec = self._plan, self._plan.specs.get(job.recipient)
        for name in (job.recipient, *(plan.specs if job.recipient == TOPIC else ())):
            # A keyed call that was turned away leaves its key free.
            endings = [e for e in stored[job, name] if job.option != "key" or e.state != "cancelled"]
            require(len(endings) <= 1 + job.revivals, "once", f"{job} was stored twice for {name}")
        if not job.accepted:
            return
        if spec is None or spec.durable:
            require(stored[job, job.recipient], "nothing_vanishes", f"{job} was accepted, and is not stored")
        elif job.life == plan.life and not (job.envelope.reply_to or job.envelope.parent_id or job.heard):
            is_handled = any(run.succeeded for run in job.runs[job.recipient])
            has_ended = is_handled or (job, job.recipient) in dead or _was_cancelled(job)
            require(has_ended, "nothing_vanishes", f"{job} was lost from memory")
        for name in sorted(self._always_listed) if job.recipient == TOPIC else ():
            if plan.specs[name].durable and TOPIC in plan.specs[name].subscribe:
                self._world.seen["published_copy"] += 1
                require(stored[job, name], "nothing_vanishes", f"{name} got no copy of {job}")


def _was_cancelled(job):
    return job.cancelled or bool(job.answers and _was_cancelled(job.answers))
