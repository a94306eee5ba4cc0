"""The table of commands, and how the end of one becomes an exit code."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from bulkheads import BulkheadsError

from .common import STATE_DIR_HELP, complain

# Name: where it lives, and its line in --help. Only the command that runs is imported.
_COMMANDS = {
    "init": ("starting:init", "Write a small working project."),
    "run": ("serve:run", "Start a node from a TOML file."),
    "check": ("serve:check", "Check a TOML file and its actors, and start nothing."),
    "status": ("status:status", "Show the tree, and what each actor is handling."),
    "stack": ("status:stack", "Print where a live actor is in its code."),
    "nodes": ("nodes:command", "List the nodes of the cluster, and when each was last seen."),
    "health": ("health:command", "Exit with 0 if the node is healthy, or say why it is not."),
    "metrics": ("metrics:command", "Print or serve metrics for Prometheus."),
    "send": ("messages:send", "Store a message for an actor, and print its id."),
    "call": ("messages:call", "Send a message, and print the reply."),
    "publish": ("messages:publish", "Send a copy to each subscriber of a topic."),
    "result": ("messages:result", "Wait for a message to end, and print its reply."),
    "messages": ("progress:messages", "Show where a message stands, or list or count messages by state."),
    "cancel": ("messages:cancel", "Withdraw or stop a message, or end a timer."),
    "pause": ("control:pause", "Hold back an actor's mail."),
    "resume": ("control:resume", "Give a paused actor its mail again."),
    "wake": ("control:wake", "Return the mail that is parked until a signal."),
    "restart": ("control:restart", "Stop a child, and start it again."),
    "reload": ("control:reload", "Move every actor to the code and the tree as they are now."),
    "approvals": ("approvals:approvals", "List the questions that wait for a person, or show one."),
    "approve": ("approvals:approve", "Approve what waits for a person."),
    "reject": ("approvals:reject", "Reject what waits for a person."),
    "draw": ("draw:command", "Print a workflow as a Mermaid flowchart."),
    "timers": ("events:timers", "List the repeating timers."),
    "events": ("events:events", "List or follow starts, crashes and other events."),
    "logs": ("logs:logs", "Show or follow what actors print and log."),
    "dlq": ("dlq:command", "List, show, retry or purge dead letters."),
    "trace": ("trace:command", "Draw a causal tree or a transcript, or list recent and failed traces."),
    "search": ("search:command", "Find messages by a word, an actor, a kind, a state or a time."),
    "keys": ("keys:keys", "List a keyed child's keys."),
    "state": ("keys:state", "Print an actor's stored state."),
    "erase": ("keys:erase", "Remove all that is stored of a key."),
    "usage": ("usage:command", "Show agents' tokens and cost, by agent and by trace."),
    "dashboard": ("dashboard:command", "Serve a web page with the tree, crashes, traces and dead letters."),
    "replay": ("messages:replay", "Deliver a stored message again, as a new trace."),
    "backup": ("backup:command", "Copy the node's state, consistently, while it runs."),
    "stop": ("control:stop", "Stop the node, and wait until it is gone."),
    "demo": ("demo:command", "Index a folder while its workers are killed, frozen and segfaulted."),
    "chaos": ("chaos:command", "Inject faults, and check that nothing is lost."),
    "bench": ("bench:command", "Measure bulkheads on this machine."),
    "completion": ("starting:completion", "Print a shell's script for tab completion."),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, attribute = _COMMANDS[cmd_name][0].split(":")
        command: click.Command = getattr(importlib.import_module(f"{__package__}.{module}"), attribute)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--state-dir", type=click.Path(path_type=Path), metavar="DIR", help=STATE_DIR_HELP)
@click.version_option(package_name="bulkheads", message="%(prog)s %(version)s")
@click.pass_context
def _group(ctx: click.Context, /, state_dir: Path | None) -> None:
    """Supervised Python actors, each in its own OS process, with no message lost."""
    if ctx.invoked_subcommand != "run":  # which takes the signals over
        ctx.ensure_object(contextlib.ExitStack).close()


def dispatch(args: Sequence[str] | None, held_signals: contextlib.ExitStack) -> int:
    """Run one command, and return its exit code. Closing `held_signals` lets the stop signals through."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with held_signals:
            if "_BULKHEADS_COMPLETE" in os.environ:  # completion runs no command, and may wait for a node
                held_signals.close()
            code = _group.main(args, prog_name="bulkheads", standalone_mode=False, obj=held_signals)
        if sys.stdout:
            sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        complain(error.format_message() + hint)
        return error.exit_code
    except click.ClickException as error:
        complain(error.format_message())
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return 130
    except BrokenPipeError:
        with contextlib.suppress(OSError):  # or Python would flush again as it exits, and say so
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except (BulkheadsError, OSError) as error:
        complain(str(error))
        return 1
    return code if type(code) is int else 0
