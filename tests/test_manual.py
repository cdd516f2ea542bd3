"""The manual against the code."""

import inspect
import re
import shlex

import pytest
import typer

import megatron_ext
from megatron_ext import training
from megatron_ext.cli.main import app
from support import command
from support.corpus import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]


def page(name):
    return (REPOSITORY / name).read_text()


def test_the_readmes_commands_print_what_it_shows(tmp_path):
    (tmp_path / "megatron_ext").mkdir()
    for name in ("demo_checkpoint", "demo_llama"):
        (tmp_path / "megatron_ext" / name).symlink_to(REPOSITORY / "megatron_ext" / name)
    session = re.search(r"```console\n(.*?)```", page("README.md"), re.DOTALL)[1]
    steps = session.split("$ megatron-ckpt ")[1:]
    assert len(steps) == 4
    for step in steps:
        words, shown = step.strip().split("\n", 1)
        printed = command.run(command.BIN / "megatron-ckpt", *shlex.split(words), cwd=tmp_path).stdout
        assert re.fullmatch(re.escape(shown).replace(r"\.\.\.", ".*"), printed.strip(), re.DOTALL), printed


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / name if name else path
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_every_flag_is_in_the_manual():
    manual = "".join(path.read_text() for path in REPOSITORY.glob("docs/*.md"))
    for name, subcommand in typer.main.get_command(app).commands.items():
        flags = [flag for parameter in subcommand.params for flag in parameter.opts if flag.startswith("--")]
        assert [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", manual)] == [], name


@pytest.mark.parametrize(("name", "module"), [("docs/api.md", megatron_ext), ("docs/training.md", training)])
def test_calls_in_the_tables_fit_their_functions(name, module):
    calls = re.findall(r"^\| `(\w+)\((.*?)\)`", page(name), re.MULTILINE)
    calls = [(function, words) for function, words in calls if function != "progress"]
    assert len(calls) > 5
    for function, words in calls:
        parameters = inspect.signature(getattr(module, function)).parameters
        shown = [word.strip() for word in words.split(",") if not word.strip().startswith("*")]
        positional = [word for word in shown if "=" not in word]
        assert positional == [n for n, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD], function
        assert {word.partition("=")[0] for word in shown} <= set(parameters), function
