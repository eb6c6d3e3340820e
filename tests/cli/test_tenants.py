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
