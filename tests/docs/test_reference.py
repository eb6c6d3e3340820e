"""The code has the text from which the reference is generated. `make docs` checks the links."""

import re
from pathlib import Path

import click
import griffe
import pytest
import yaml

from scripts.docs.commands import contexts

ROOT = Path(__file__).parents[2]
PACKAGES = (
    *("mainline_jobs", "mainline_jobs.step", "mainline_jobs.testing", "mainline_jobs.local"),
    *("mainline_jobs.web", "mainline_middleware"),
)


@pytest.fixture(scope="module")
def source():
    extensions = griffe.load_extensions(str(ROOT / "scripts/docs/bound_methods.py"))
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "middleware"], extensions=extensions)
    for package in "mainline_middleware", "mainline_jobs":
        loader.load(package)
    return loader.modules_collection


def names_in_the_reference(source):
    """Each name on the page, with the members that it lists, or else with all of its public methods."""
    page = (ROOT / "docs/reference/api.md").read_text()
    for name, settings in re.findall(r"^::: (\S+)\n((?: .*\n)*)", page, re.M):
        yield name
        if settings:
            members = yaml.safe_load(settings)["options"]["members"] or []
        else:
            members = [one for one in source[name].functions if not one.startswith("_")]
        yield from (f"{name}.{member}" for member in members)


def test_every_public_name_is_in_the_reference_and_has_a_docstring(source):
    shown = {name: source[name] for name in names_in_the_reference(source)}
    assert [name for name, one in shown.items() if not one.docstring] == []
    # A name that two packages export is shown once.
    definitions = {one.canonical_path for one in shown.values()}
    exported = [f"{package}.{name}" for package in PACKAGES for name in source[package].exports]
    assert [name for name in exported if source[name].canonical_path not in definitions] == []


def test_every_command_and_option_has_help():
    missing = [
        f"{context.command_path}: {one.name}"
        for context in contexts()
        for one in (context.command, *context.command.params)
        if not isinstance(one, click.Argument) and not one.help
    ]
    assert missing == []
