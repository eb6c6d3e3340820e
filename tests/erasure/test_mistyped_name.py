from click.testing import CliRunner

from mainline_jobs.cli import main


def test_a_mistyped_name_does_not_pass_for_an_erased_tenant(broker, routed, url):
    job = routed(actor_name="work")(lambda: None).send_with_options(tenant="acme")
    said = CliRunner().invoke(main, ["erase", "--tenant", "acm", "--yes"], env={"DATABASE_URL": url}).output
    assert said.startswith("No job has the tenant 'acm', so check the name")
    assert broker.job(job).state == "ready"
