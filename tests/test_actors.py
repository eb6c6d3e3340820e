from datetime import timedelta

import dramatiq
import pytest

from mainline_jobs import Broker, ConfigurationError, MessageError, OptionError, Registry, RoutingError, actor

pytestmark = pytest.mark.dramatiq


@pytest.fixture(autouse=True)
def broker(monkeypatch):
    broker = Broker(registry=Registry())
    broker.registry.add_queue("media", budget=1)
    broker.registry.add_kind("resize", queue="media")
    monkeypatch.setattr(dramatiq.broker, "global_broker", broker)
    return broker


def resize(size=1):
    return size * 2


@pytest.mark.parametrize("decorator", [actor, actor(), actor(max_retries=5), actor(queue_name="media")])
def test_an_actor_gets_the_queue_of_its_functions_name(broker, decorator):
    declared = decorator(resize)
    assert isinstance(declared, dramatiq.Actor)
    assert declared.queue_name == "media"
    assert broker.get_actor("resize") is declared


def test_actor_name_is_the_kind():
    assert actor(lambda: None, actor_name="resize").queue_name == "media"


def test_calling_an_actor_is_a_plain_call_that_needs_no_database():
    assert actor(resize)(21) == 42


def test_an_unrouted_actor_is_refused_at_import(broker):
    with pytest.raises(RoutingError, match="'crop' has no queue"):
        actor(resize, actor_name="crop")
    assert not broker.actors


def test_an_actor_cannot_disagree_with_its_route():
    with pytest.raises(RoutingError, match="'resize' says queue 'other', but is routed to 'media'"):
        actor(resize, queue_name="other")


def test_an_actor_before_set_broker_is_refused(monkeypatch):
    monkeypatch.setattr(dramatiq.broker, "global_broker", None)
    with pytest.raises(ConfigurationError, match="set_broker"):
        actor(resize)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"max_retires": 1}, "Did you mean 'max_retries'"),
        ({"queue": "media"}, "add_kind"),
        ({"unique_key": "a"}, "send_with_options"),
        ({"region": "a"}, "middleware"),
        ({"time_limit": "10s"}, "time_limit is a timedelta or a number of milliseconds"),
        ({"min_backoff": timedelta(seconds=-1)}, "min_backoff cannot be negative"),
        ({"max_retries": "3"}, "max_retries is a number"),
        ({"priority": "high"}, "priority is a whole number"),
    ],
)
def test_a_bad_option_names_the_actor_and_the_fix(broker, options, fix):
    with pytest.raises(OptionError, match=f"actor 'resize'.*{fix}"):
        actor(resize, **options)
    assert not broker.actors


@pytest.mark.parametrize("name", ["min_backoff", "max_backoff", "time_limit", "max_age", "result_ttl"])
@pytest.mark.parametrize("decorator", [actor, dramatiq.actor])
def test_a_timedelta_becomes_dramatiqs_milliseconds(decorator, name):
    assert decorator(resize, **{name: timedelta(seconds=1.5)}).options[name] == 1500


@pytest.mark.parametrize(
    ("option", "fix"),
    [
        ("bind", "current_job"),
        ("name", "actor_name"),
        ("autoretry_for", "Every error is retried"),
        ("retry_backoff", "min_backoff"),
        ("ignore_result", "only with store_results=True"),
    ],
)
def test_an_option_of_a_celery_task_is_refused_with_what_to_do(option, fix):
    with pytest.raises(OptionError, match=fix):
        actor(lambda: None, **{option: True})


def test_an_option_that_is_sent_as_an_argument_points_to_send_with_options():
    with pytest.raises(MessageError, match="For the option tenant, use send_with_options"):
        actor(lambda image: None, actor_name="resize").send(1, tenant="acme")
