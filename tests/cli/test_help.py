"""The commands' reference is generated from their help."""

import re

import click

from mainline_jobs.cli import COMMANDS, main


def test_every_option_and_argument_is_explained():
    unexplained = []
    for name in COMMANDS:
        command = main.get_command(click.Context(main), name)
        for parameter in command.params:
            if isinstance(parameter, click.Option):
                explained = parameter.help
            else:
                words = re.findall(r"[A-Z]+", parameter.metavar or parameter.name.upper())
                explained = all(word in command.help for word in words)
            if not explained:
                unexplained.append((name, parameter.name))
    assert unexplained == []
