import pytest

from mainline_actors.signing import profile_auto_refresh, signing_health_check, signing_provision


@pytest.fixture
def serials(mainline, database):
    database.query(
        """
        INSERT INTO mainline.profiles VALUES
        ('app-1', 'old', now() + interval '200 days'),
        ('app-2', 'old', now() + interval '2 days'),
        ('app-3', 'old', now() - interval '2 days')
        """
    )
    return lambda: dict(database.query("SELECT product_id, serial FROM mainline.profiles"))


def test_provisioning_asks_only_for_a_profile_that_is_needed(serials):
    signing_provision("app-1")
    signing_provision("app-4")
    first = serials()
    signing_provision("app-4")
    assert first["app-1"] == "old"
    assert first["app-4"] == serials()["app-4"]


def test_the_refresh_renews_profiles_that_expire_soon(serials):
    profile_auto_refresh()
    assert {product for product, serial in serials().items() if serial != "old"} == {"app-2", "app-3"}


def test_the_health_check_lists_what_cannot_be_signed_now(serials, database):
    signing_health_check()
    signing_provision("app-4")
    signing_health_check()
    assert dict(database.query("TABLE mainline.signing_problems")) == {
        "app-3": "expired",
        "app-5": "no profile",
    }


def test_without_an_address_nothing_calls_the_app_store(mainline, monkeypatch):
    monkeypatch.delenv("APP_STORE_URL")
    with pytest.raises(RuntimeError, match="APP_STORE_URL is not set"):
        signing_provision("app-1")
