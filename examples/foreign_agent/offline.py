"""One ticket against a scripted model, with the desk killed during the agent's run and again after it."""

import os
import signal
import time
from pathlib import Path

from bulkheads import start
from bulkheads.agents.testing import ModelServer, Request, say, use


def main() -> None:
    os.environ |= {"PYDANTIC_AI_NO_BANNER": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1"}

    def signal_to(name: str, number: int) -> None:
        os.kill(node.status()[name].pids[0], number)

    def script(request: Request) -> object:
        print(f"The model is asked for turn {request.turn}.")
        if len(model.requests) == 2:
            print("SIGKILL, during the run.")
            signal_to("desk", signal.SIGKILL)
        if not request.turn:
            return use("look_up_order", number="B-42")
        return say({"team": "billing", "reply": f"Your order was {request.last_text}."})

    tree = Path(__file__).with_name("bulkheads.toml")
    with ModelServer(script) as model, model.sealed(), start(tree) as node:
        signal_to("queues", signal.SIGSTOP)  # holds the desk between its step and its end
        reply = node.ref("desk").submit("triage", "Where is order B-42?")
        while not (reply.done() or (queues := node.status()["queues"]).queued or queues.running):
            time.sleep(0.01)
        print("SIGKILL, after the run.")
        signal_to("desk", signal.SIGKILL)
        signal_to("queues", signal.SIGCONT)
        print(reply.result(60))
        print(f"Restarts: {node.status()['desk'].restarts}. Requests refused: {len(model.violations)}.")


if __name__ == "__main__":
    main()
