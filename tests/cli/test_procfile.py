import re
from pathlib import Path

import pytest
from honcho.environ import parse_procfile

from mainline_jobs.cli.procfile import rewrite
from tests.cli.in_process import command_fixture  # noqa: F401

MEDIA = "worker-media: mainline-jobs worker media --app shop"
RELEASE = "worker-release: mainline-jobs worker release --app shop"
DASHBOARD = "dashboard: mainline-jobs web --app shop"
PROCFILE = Path("Procfile")


def queue_named(name):
    return f"""
        registry.add_queue({name!r}, 1)
        registry.add_kind({name!r}, {name!r})
        actor(lambda: None, actor_name={name!r})"""


def test_each_queue_gets_a_process_that_honcho_reads_and_heroku_does_not_reserve(command):
    assert command("procfile", more=queue_named("eu.mail")).stdout == PROCFILE.read_text()
    assert parse_procfile(PROCFILE.read_text()).processes == {
        "worker-media": "mainline-jobs worker media --app shop",
        "worker-release": "mainline-jobs worker release --app shop",
        "worker-eu-mail": "mainline-jobs worker eu.mail --app shop",
        "dashboard": "mainline-jobs web --app shop",
    }


def test_rewriting_keeps_the_order_the_options_and_every_line_that_is_not_ours(command):
    theirs = [
        "release: mainline-jobs migrate",
        "worker-small: mainline-jobs worker media release",
        "worker-media-2: mainline-jobs worker media --gevent",
        "dashboard: ./with-login mainline-jobs web",
    ]
    old = [
        "# Mostly waits for the network.",
        "worker-media: mainline-jobs worker media --app old --gevent --grace 5",
        "worker-removed: mainline-jobs worker removed --app old",
    ]
    PROCFILE.write_text("\n".join([*old, *theirs]))
    assert command("procfile").stdout.splitlines() == [
        old[0],
        f"{MEDIA} --gevent --grace 5",
        *theirs,
        RELEASE,
    ]
    assert command("procfile", "--check").exit_code == 0


def test_names_are_valid_and_distinct_and_stay_with_their_queues():
    queues = ["a_b", "a.b", "A-b", "a-b", "a-b_", "_", "x" * 45 + "_", "x" * 45]
    at_once = parse_procfile(rewrite("", queues, "shop")).processes
    assert at_once["worker-a-b"].split()[2] == "a-b"
    one_by_one = ""
    for count in range(1, len(queues) + 1):
        before, one_by_one = one_by_one, rewrite(one_by_one, queues[:count], "shop")
        assert one_by_one.startswith(before)
    for processes in at_once, parse_procfile(one_by_one).processes:
        assert len(processes) == len(queues) + 1
        assert all(re.fullmatch(r"[a-z0-9]([a-z0-9-]{,61}[a-z0-9])?", name) for name in processes)
    assert rewrite(one_by_one, queues, "shop") == one_by_one


def test_a_line_with_an_invalid_name_is_renamed_with_its_options(command):
    theirs = "worker-my_own: ./wrapped mainline-jobs worker my_own"
    old = [
        MEDIA,
        RELEASE,
        DASHBOARD,
        theirs,
        "worker-EU_mail: mainline-jobs worker EU.mail --app shop --gevent",
    ]
    PROCFILE.write_text("\n".join(old))
    done = command("procfile", more=queue_named("EU.mail") + queue_named("my_own"))
    assert done.stdout.splitlines() == [*old[:4], old[4].replace("worker-EU_mail", "worker-eu-mail")]
    assert done.stderr.endswith("scale up: worker-eu-mail\n")


def test_check_fails_on_a_stale_procfile_and_changes_nothing(command):
    assert command("procfile", "--check").exit_code == 1
    assert not PROCFILE.exists()
    written = command("procfile").stdout
    stale = command("procfile", "--check", more=queue_named("new"))
    assert stale.exit_code == 1
    assert "out of date" in stale.stderr
    assert PROCFILE.read_text() == written


def test_a_procfile_saved_on_windows_is_current(command):
    PROCFILE.write_bytes(f"{MEDIA}\r\n{RELEASE}\r\n{DASHBOARD}\r\n".encode("utf-8-sig"))
    assert command("procfile", "--check").exit_code == 0


@pytest.mark.parametrize(
    ("encoding", "more", "error"),
    [
        ("utf-16", "", "not UTF-8"),
        ("utf-8", "registry.add_queue('idle', 1)", "'idle'"),
    ],
)
def test_a_refusal_leaves_the_procfile_as_it_was(command, encoding, more, error):
    PROCFILE.write_text("web: serve\n", encoding=encoding)
    done = command("procfile", more=more)
    assert done.exit_code == 1
    assert error in done.stderr
    assert PROCFILE.read_text(encoding=encoding) == "web: serve\n"
