import uuid

import pytest

from mainline_jobs import OptionError


@pytest.fixture
def jobs(routed, broker, database):
    routed("other", actor_name="other")(lambda: None)
    job = routed(actor_name="job")(lambda: None)
    database.retrying(broker.publish)
    return {tenant: job.send_with_options(tenant=tenant).message_id for tenant in ("acme co", "7", None)}


def test_a_tenant_chooses_jobs_for_every_command_and_is_shown(jobs, run):
    def everything():
        return {job["tenant"]: (job["state"], job["queue"]) for job in run("list", "--json")}

    others = {"7": ("ready", "work"), None: ("ready", "work")}
    assert [job["id"] for job in run("list", "--tenant", "acme co", "--json")] == [jobs["acme co"]]
    assert "acme co" in run("list")
    assert "Tenant           acme co" in run("show", jobs["acme co"])
    for command, after in (
        (["cancel"], {"acme co": ("cancelled", "work")}),
        (["retry"], {"acme co": ("ready", "work")}),
        (["move", "--to", "other"], {"acme co": ("ready", "other")}),
        (["discard", "--state", "ready"], {}),
    ):
        assert run(*command, "--tenant", "acme co").endswith(" 1 job.\n")
        assert everything() == others | after
    # As from a shell variable that was never set.
    assert "tenant is a non-empty string" in run("cancel", "--kind", "job", "--tenant", "", exit_code=1)


def test_a_paused_tenant_is_known_to_why_and_status(jobs, run):
    assert run("pause", "--tenant", "acme co") == "Paused tenant acme co. Its running jobs will finish.\n"
    assert "resume --tenant 'acme co'" in run("why", jobs["acme co"])
    assert [run("why", id, "--json")["reason"] for id in jobs.values()] == [
        "paused",
        "no_worker",
        "no_worker",
    ]
    assert "Paused tenants: acme co." in run("status")
    assert run("resume", "--tenant", "acme co") == "Resumed tenant acme co.\n"
    assert run("status", "--json")["paused_tenants"] == []
    assert "no job has that tenant" in run("pause", "--tenant", "acne co")
    assert "exactly one" in run("pause", "work", "--tenant", "7", exit_code=1)


def test_control_takes_a_tenant_in_the_forms_that_a_send_does(jobs, broker, database):
    assert broker.control.cancel(tenant=0) == 0
    assert broker.control.cancel(tenant=7) == 1
    broker.control.pause(tenant=(tenant := uuid.uuid4()))
    assert database.query("SELECT scope, name FROM dramatiq.paused") == [("tenant", str(tenant))]
    with pytest.raises(OptionError, match="NUL"):
        broker.control.pause(tenant="\0")


def test_a_tenants_own_limit_is_set_listed_and_reset(jobs, run):
    assert run("tenant-limit", "work", "acme co", "3") == "Tenant acme co may run 3 jobs at once in work.\n"
    assert "Tenants with limits of their own: acme co (3 in work)." in run("status")
    assert "no job has that tenant" in run("tenant-limit", "work", "acne co", "1")
    assert "either JOBS or --reset" in run("tenant-limit", "work", "7", exit_code=2)
    run("tenant-limit", "work", "acne co", "--reset")
    assert run("status", "--json")["tenant_limits"] == [{"queue": "work", "tenant": "acme co", "most": 3}]


def test_a_pause_with_an_end_says_when_that_is(jobs, run):
    until = "until 2100-01-31 02:00:00 UTC"
    assert f"Paused tenant 7 {until}." in run("pause", "--tenant", "7", "--until", "2100-01-31T02:00Z")
    assert until in run("pause", "--tenant", "7", "--until", "10m")
    assert f"tenant 7 is paused {until}" in run("why", jobs["7"])
    assert f"Paused tenants: 7 ({until})." in run("status")
    for bad in ("10", "soon", "2100-01-31T02:00", "2001-01-31T02:00Z"):
        assert "Give a span" in run("pause", "work", "--until", bad, exit_code=2)


@pytest.mark.parametrize("command", ["retry", "cancel"])
def test_a_change_takes_only_the_exact_tenant_and_names_the_one_that_a_list_would_show(routed, run, command):
    routed(actor_name="job")(lambda: None).send_with_options(tenant="acme", delay=3_600_000)

    assert len(run("list", "--json", "--tenant", "Acme")) == 1
    said = run(command, "--state", "scheduled", "--tenant", "Acme")
    assert said.endswith(" 0 jobs.\nNo job has the tenant 'Acme'. Did you mean 'acme'?\n")
    assert run(command, "--state", "dead", "--tenant", "acme", "--kind", "job").endswith(" 0 jobs.\n")


@pytest.mark.parametrize("option", ["--state", "--queue", "--kind", "--tenant", "--error"])
def test_an_empty_filter_is_refused_rather_than_listing_everything(run, option):
    assert f"{option} is empty" in run("list", option, "", exit_code=2)
