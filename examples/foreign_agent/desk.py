"""The actors around `support_agent`."""

from pydantic import BaseModel
from support_agent import Triage, agent

from bulkheads import Actor, handler


class Desk(Actor):
    @handler
    def triage(self, ticket: str) -> str:
        triage = agent.run_sync(ticket).output
        place = self.ctx.ref("queues").call(Queues.file, triage, idempotency_key=self.ctx.message.id)
        return f"{triage.reply} You are number {place} for {triage.team}."


class Filed(BaseModel):
    counts: dict[str, int] = {}


class Queues(Actor):
    state: Filed

    @handler
    def file(self, triage: Triage) -> int:
        self.state.counts[triage.team] = self.state.counts.get(triage.team, 0) + 1
        return self.state.counts[triage.team]
