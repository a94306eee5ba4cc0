"""The references list the whole public surface, and the manual's links, commands and trees are sound."""

import ast
import dataclasses
import inspect
import json
import re
import subprocess
import tomllib
from collections import defaultdict

import click
import pytest
import surface
from support.docs import DOCS, PAGES, ROOT, blocks, command_lines, prose, whole_toml

import bulkheads
from bulkheads import agents
from bulkheads.protocols.specs import Settings
from bulkheads.supervisor.host.configfile import read_config

COMMANDS = dict(surface.commands())
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def section(page, heading):
    """Up to the next heading of the same level or a higher one."""
    level, text = heading.index(" "), prose(DOCS / page).partition(f"\n{heading}\n")[2]
    return re.split(rf"\n#{{1,{level}}} ", text)[0]


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def names_in(text):
    return {re.match(r"\w*", span)[0] for span in spans(text)}


def rows(text):
    return [re.split(r"(?<!\\)\|", line)[1:-1] for line in text.splitlines() if line.startswith("| `")]


# The references


@pytest.mark.parametrize("module", surface.MODULES)
def test_the_api_lists_every_public_name(module):
    listed = names_in(section("api.md", f"## `{module}`"))
    assert [name for home, name, _ in surface.exports() if home == module and name not in listed] == []


@pytest.mark.parametrize("name", ["Node", "Ref", "Context", "History"])
def test_the_api_lists_the_members_and_no_others(name):
    listed = names_in("".join(cell for row in rows(section("api.md", f"### `{name}`")) for cell in row[:-1]))
    assert listed == {member for member in surface.members(getattr(bulkheads, name)) if member[0] != "_"}


def test_the_apis_signatures_are_the_real_ones():
    owners = {f"## `{module}`": __import__(module, fromlist="*") for module in surface.MODULES}
    owners |= {f"### `{name}`": getattr(bulkheads, name) for name in ("Node", "Ref", "Context", "History")}
    for heading, owner in owners.items():
        table = rows(section("api.md", heading).partition("\n#")[0])
        signatures = [span for row in table for span in spans(row[0]) if "(" in span]
        assert signatures
        for span in signatures:
            name, written = span.partition("(")[0], {}
            exec(f"def {span}: pass", written)
            if name == "tool":  # its keywords are in an overload
                continue
            real = inspect.signature(getattr(owner, name)).parameters
            said = inspect.signature(written[name]).parameters
            assert _named(said) == _named(real), span
            for parameter in said.values():
                if parameter.default not in (..., parameter.empty):
                    assert parameter.default == real[parameter.name].default, span


def _named(parameters):
    kept = (p for p in parameters.values() if p.name != "self" and p.kind != p.VAR_KEYWORD)
    return [(parameter.name, parameter.kind == parameter.KEYWORD_ONLY) for parameter in kept]


def test_the_api_lists_the_fields_of_each_record():
    table = rows(section("api.md", "### Records"))
    assert table
    for name, _, listed in table:
        record = getattr(bulkheads, name.strip(" `"))
        fields = {field for field in inspect.signature(record).parameters if field[0] != "_"}
        assert fields <= names_in(listed) <= fields | set(dir(record)), name


@pytest.mark.parametrize("spec", ["Supervisor", "Child", "Schedule", "Sandbox", "Node", "Cluster"])
def test_the_configuration_lists_every_key_with_its_default(spec):
    fields = dataclasses.fields(Settings if spec == "Node" else getattr(bulkheads, spec))
    listed = {
        key.strip(" `"): value.strip(" `")
        for key, value, _ in rows(section("configuration.md", f"## {spec}"))
    }
    assert listed.keys() == {field.name for field in fields}
    for field in fields:
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if listed[field.name] == "required":
            assert default in (dataclasses.MISSING, "", ())
        else:
            assert ast.literal_eval(listed[field.name]) == default, field.name


@pytest.mark.parametrize(
    ("page", "actor"),
    [("budgets", "Budget"), ("mcp", "McpServer"), ("observer", "Observer"), ("programs", "Program")],
)
def test_a_built_in_actors_page_lists_its_arguments(page, actor):
    listed = names_in("".join(row[0] for row in rows(prose(DOCS / f"{page}.md"))))
    assert inspect.signature(getattr(agents, actor)).parameters.keys() - listed == set()


def test_the_agents_page_lists_every_setting():
    listed = names_in("".join(row[0] for row in rows(section("agents.md", "## Settings"))))
    assert listed == {name for name in agents.Agent.__settings__ if name[0] != "_"}


def test_the_configuration_lists_every_extra():
    listed = names_in("".join(row[0] for row in rows(section("configuration.md", "## Extras"))))
    assert listed == EXTRAS.keys() - {"dev"}


def test_the_commands_page_lists_every_command_and_flag():
    listed = defaultdict(set)
    for row in rows(prose(DOCS / "cli.md").partition("## Tokens and cost")[0]):
        is_shared = row[0].startswith(" `--")  # options, and then the commands that take them
        for span in spans(row[is_shared]):
            listed[_command_in(["bulkheads", *span.split()])].update(_flags(row[0] if is_shared else span))
    for row in rows(section("cli.md", "## Output")):
        for span in spans(row[0]):
            listed[_command_in(["bulkheads", *span.split()])].add("--json")
    assert listed == {
        path: {flag for flag in _options(path) if flag.startswith("--")} - {"--state-dir", "--help"}
        for path, command in COMMANDS.items()
        if not isinstance(command, click.Group)
    }


def _flags(text):
    return re.findall(r"(?<![\w-])--?[a-z][\w-]*", text)


def _command_in(words):
    return next(path for size in (3, 2, 1) if (path := " ".join(words[:size])) in COMMANDS)


def _options(path):
    return {"--help"} | {
        name for p in COMMANDS[path].params for name in (*p.opts, *p.secondary_opts) if name.startswith("-")
    }


# Every page


def test_every_link_leads_somewhere():
    broken, links = [], 0
    for page in PAGES:
        for link in re.findall(r'(?:\]\(|src="|srcset=")([^)"]+)', prose(page)):
            if "://" not in link:
                links += 1
                path, _, anchor = link.partition("#")
                target = page.parent / path if path else page
                if not target.exists() or (anchor and anchor not in _anchors(target)):
                    broken.append(f"{page.name}: {link}")
    assert links and broken == []


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_commands_in_the_prose_exist_with_their_flags():
    for page in PAGES:
        for span in spans(prose(page)):
            words = span.split()
            if len(words) > 1 and words[0] == "bulkheads" and re.fullmatch("[a-z]+", words[1]):
                path = _command_in(words)
                assert path != "bulkheads" and set(_flags(span)) <= _options(path), f"{page.name}: {span}"
            assert not re.match(r"pip install '?bulkheads", span), "it is not in a registry"


@pytest.mark.parametrize("block", list(blocks(*PAGES, language="sh")), ids=str)
def test_a_shell_block_uses_what_exists(block):
    subprocess.run(["sh", "-n"], input=block.text, text=True, check=True)
    for program, *args in command_lines(block.text):
        if program == "bulkheads":
            _parse(COMMANDS["bulkheads"], [word for word in args if not re.fullmatch(r"\[[A-Z]+\]", word)])
        elif program == "make":
            assert f"\n{args[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "python" and args[0].endswith(".py"):
            assert (block.page.parent / args[0]).exists() or (ROOT / args[0]).exists()
        elif program == "pip":
            assert not any(word.startswith("bulkheads") for word in args), "it is not in a registry"
            for extras in re.findall(r"\.\[(.*?)\]", " ".join(args)):
                assert set(extras.split(",")) <= EXTRAS.keys()


def _parse(command, args, parent=None):
    """All that the real command does before it acts."""
    context = command.make_context(command.name, list(args), parent)
    if isinstance(command, click.Group):
        name = next(word for word in args if word in command.list_commands(context))
        _parse(command.get_command(context, name), args[args.index(name) + 1 :], context)
    elif isinstance(payload := context.params.get("payload"), str):
        json.loads(payload)


@pytest.mark.parametrize("block", list(blocks(*PAGES, language="toml")), ids=str)
def test_a_toml_block_loads_and_fits_the_built_in_actors(block, tmp_path):
    (tmp_path / "bulkheads.toml").write_text(whole_toml(block))
    tree, _ = read_config(tmp_path / "bulkheads.toml")
    children = [spec for spec in tree.walk() if isinstance(spec, bulkheads.Child)]
    built_in = [dataclasses.replace(c, cwd=None) for c in children if c.actor.startswith("bulkheads")]
    bulkheads.check(bulkheads.Supervisor("app", built_in))
