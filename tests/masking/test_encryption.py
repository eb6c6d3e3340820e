"""The recipe in docs/how-to/encryption.md."""

import re
from pathlib import Path

import dramatiq
import pytest
from click.testing import CliRunner
from cryptography.fernet import Fernet

from mainline_jobs import current_job, step
from mainline_jobs.cli import main
from mainline_jobs.web.app import build
from tests.support import wait_for_state

PAGE = Path(__file__).parents[2] / "docs/how-to/encryption.md"
CARD, TOKEN = "4111-2222-3333", "tok_" + "x8Fq2Lw9"


@pytest.fixture
def encrypt(monkeypatch):
    def encrypt(*keys):
        monkeypatch.setenv("JOBS_KEYS", ",".join(key.decode() for key in keys))
        exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1], {})

    before = dramatiq.get_encoder()
    yield encrypt
    dramatiq.set_encoder(before)


def test_no_table_has_a_secret_and_only_the_app_can_show_the_job(
    encrypt, routed, start_worker, database, url
):
    encrypt(Fernet.generate_key())

    def decline(card, token):
        current_job().progress(1, 2, f"charging {card}")
        raise ValueError(f"declined {card!r} with {token}")

    @routed(max_retries=1, min_backoff=1, max_backoff=1, secret=["card"])
    def charge(order, card):
        step.run("decline", decline, card, step.run("token", lambda: TOKEN))

    id = charge.send("order-5", CARD).message_id
    start_worker()
    wait_for_state(database, id, "dead")

    tables = database.query("SELECT tablename FROM pg_tables WHERE schemaname = 'dramatiq'")
    stored = str([database.query(f"SELECT one::text FROM dramatiq.{name} AS one") for (name,) in tables])
    assert "with ********" in stored
    assert not re.search(f"order-5|{CARD}|{TOKEN}", stored)

    def show(*words):
        return (
            CliRunner()
            .invoke(main, ["show", id, *words], env={"DATABASE_URL": url}, catch_exceptions=False)
            .output
        )

    for text in (show(), build(database, None, None, "river").test_client().get(f"/jobs/{id}").text):
        assert "show --app MODULE" in text
        assert "declined" in text
    # Any module will do, since this process has set the broker and the encoder.
    decoded, revealed = show("--app", "json"), show("--app", "json", "--reveal")
    assert '["order-5", "********"]' in decoded
    assert not re.search(f"{CARD}|{TOKEN}", decoded)
    assert f'["order-5", "{CARD}"]' in revealed
    assert TOKEN in revealed


def test_jobs_from_before_the_encoder_or_the_new_key_still_run(encrypt, routed, start_worker):
    double = routed(actor_name="double", store_results=True)(lambda n: 2 * n)
    old, new = Fernet.generate_key(), Fernet.generate_key()
    messages = [double.send(1)]
    encrypt(old)
    messages.append(double.send(2))
    encrypt(new, old)
    messages.append(double.send(3))
    start_worker()
    assert [message.get_result(block=True, timeout=30_000) for message in messages] == [2, 4, 6]
