"""Generated secrets, followed from real jobs to every page, command, log line and span."""

import html
import json
import logging
import re
import traceback
from datetime import timedelta
from random import Random

import pytest
from click.testing import CliRunner
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from mainline_jobs import current_job, step
from mainline_jobs.cli import COMMANDS, main
from mainline_jobs.web.app import build
from mainline_middleware.telemetry import tracing
from tests.masking.quoting import generate, given_away, pieces
from tests.support import count_states, wait_until

SEED, CASES = 23, 24
# Every other command must be run below, so that a new one cannot be missed.
PRINT_NOTHING_OF_A_JOB = {
    *("migrate", "check", "procfile", "local", "worker", "send", "monitoring", "web", "plan"),
    *("cancel", "discard", "move", "event", "pause", "resume", "budget", "erase", "tenant-limit"),
}
IDS_AND_TIMES = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|0x[0-9a-f]{12,}|trace_id=\w+|\d\.\d{3,}"
)


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    monkeypatch.setattr(tracing, "_apps_provider", lambda: provider)
    monkeypatch.setattr(tracing, "_tracing", None)
    return exporter


def texts_in(value):
    if isinstance(value, dict | list):
        return [
            text
            for part in ([*value, *value.values()] if type(value) is dict else value)
            for text in texts_in(part)
        ]
    return [str(value)]


def test_no_page_command_log_line_or_span_has_a_recognisable_part_of_a_secret(
    spans, routed, start_worker, database, url, caplog
):
    random = Random(SEED)
    cases = [generate(random) for _ in range(CASES)]

    def fail(n):
        current_job().progress(1, 2, f"trying {cases[n].quoted}")
        try:
            raise KeyError(cases[n].quoted)
        except KeyError as cause:
            error = ValueError(f"refused {cases[n].quoted}")
            error.add_note(f"given {cases[n].quoted}")
            raise (ExceptionGroup("refused all", [error]) if n % 3 == 0 else error) from cause

    @routed(max_retries=0)
    def report(message, outcome):
        raise RuntimeError(f"cannot report {outcome}")

    @routed(max_retries=0, secret=["card"], on_failure="report")
    def declared(n, card):
        fail(n)

    @routed(max_retries=1, min_backoff=1, max_backoff=1)
    async def nested(n, login):
        fail(n)

    @routed(max_retries=0, on_failure="report")
    def stepwise(n):
        token = step.run("token", lambda: cases[n].secret)
        step.sleep("replay", timedelta(milliseconds=1 + n % 8))
        step.run("echo", lambda: {"sent": cases[n].quoted})
        step.with_options(max_retries=1, min_backoff=1, max_backoff=1).run(
            f"use {token}"[:60].replace("\n", " ").replace("\t", " "), fail, n
        )

    @routed(max_retries=0, store_results=True)
    def returns(n, api_key):
        return {"echo": cases[n].quoted}

    sends = (
        lambda n, secret: declared.send_with_options(
            args=(n, secret), concurrency_key=f"card:{secret!a}"[:200]
        ),
        lambda n, secret: nested.send(n, {"user": "ann", "password": secret}),
        lambda n, secret: stepwise.send(n),
        lambda n, secret: returns.send(n, api_key=secret),
    )
    for n, case in enumerate(cases):
        sends[n % 4](n, case.secret)
    caplog.set_level(logging.DEBUG, "mainline_jobs")
    caplog.set_level(logging.DEBUG, "mainline_middleware")
    worker = start_worker()
    expected = {"dead": CASES // 4 * 5, "done": CASES // 4}
    wait_until(lambda: count_states(database) == expected, what=lambda: count_states(database))
    worker.stop()
    jobs = database.query("SELECT id::text, kind FROM dramatiq.job")

    shown, commands = {}, set()

    def run(*words):
        commands.add(words[0])
        result = CliRunner().invoke(main, words, env={"DATABASE_URL": url}, catch_exceptions=False, input="n")
        assert result.exit_code != 2, result.output
        shown[words] = "\n".join(texts_in(json.loads(result.stdout))) if "--json" in words else result.output

    for id, kind in jobs:
        run("show", id)
        run("show", id, "--json")
        if kind == "stepwise":
            run("why", id)
            run("signal", id, "go")
            run("retry", id, "--from", "echo")
    for command in ("list", "status", "schedules", "doctor", "audit"):
        run(command)
        run(command, "--json")
    assert set(COMMANDS) - commands - PRINT_NOTHING_OF_A_JOB == set()

    site = build(database, None, None, "river")
    for rule in site.url_map.iter_rules():
        if "GET" in rule.methods and rule.endpoint != "static":
            for path in {
                rule.rule.replace("<id>", id)
                for id, kind in jobs
                if "retry" not in rule.rule or kind == "stepwise"
            }:
                page = site.test_client().get(path, query_string={"from": "echo"})
                assert page.status_code == 200, path
                shown[path] = html.unescape(page.text)

    ours = [record for record in caplog.records if record.name.startswith("mainline_")]
    errors = [record.exc_info[1] for record in ours if record.exc_info]
    shown["log"] = "\n".join(map(logging.Formatter().format, ours))
    shown["logged errors"] = "\n".join(
        repr(error) + "".join(traceback.format_exception(error)) for error in errors
    )
    shown["spans"] = "\n".join(texts_in([json.loads(span.to_json()) for span in spans.get_finished_spans()]))

    for place in ("log", "logged errors", "spans", "/failures", ("list",)):
        assert "********" in shown[place], place
    assert "refused" in shown["log"] and "in fail" in shown["logged errors"]  # noqa: PT018
    assert "step use ********" in shown["spans"]
    for place, text in shown.items():
        text = IDS_AND_TIMES.sub("", text)
        for case in cases:
            assert not given_away(case, text), (place, case)
            # Nor does it show as it was quoted.
            spelt = pieces(case.quoted, 16) if case.quoted.isalnum() else set()
            assert case.quoted not in text and not [one for one in spelt if one in text], (place, case)  # noqa: PT018
    for case in cases:
        search = case.secret[:6].strip()
        if search.isprintable() and len(search) > 4:
            run("list", "--search", search, "--json")
            assert shown["list", "--search", search, "--json"] == "", case
