from datetime import timedelta

import dramatiq
import pytest

from mainline_jobs import Broker, ConfigurationError, Registry, RoutingError


@pytest.fixture
def registry():
    return Registry()


@pytest.fixture
def broker(registry):
    return Broker(registry=registry)


def declare(broker, kind, queue, **options):
    return dramatiq.actor(lambda *args: None, actor_name=kind, queue_name=queue, broker=broker, **options)


def in_module(name, source, registry):
    exec(compile(source, name, "exec"), {"registry": registry})


def test_a_kind_may_be_routed_before_its_queue_is_declared(registry, broker):
    registry.add_kind("resize", queue="media")
    registry.add_queue("media", budget=3)
    declare(broker, "resize", "media")
    registry.check(broker)
    assert registry.queue_for("resize") == "media"
    assert registry.queues["media"].budget == 3


def test_there_is_no_default_queue(registry):
    registry.add_queue("default", budget=1)
    with pytest.raises(RoutingError, match=r"'resize' has no queue.*add_kind"):
        registry.queue_for("resize")


def test_a_misspelt_kind_gets_the_nearest_one(registry):
    registry.add_kind("apprank_scan_country", queue="scan")
    with pytest.raises(RoutingError, match="Did you mean 'apprank_scan_country'"):
        registry.queue_for("apprank_scan_contry")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("add_kind('resize', queue='media')", "add_kind('resize', queue='media')"),
        ("add_kind('resize', queue='media')", "add_kind('resize', queue='other')"),
        ("add_queue('resize', budget=1)", "add_queue('resize', budget=1)"),
        ("add_queue('resize', budget=1)", "add_queue('resize', budget=2)"),
    ],
)
def test_a_second_registration_is_refused_and_names_both_places(registry, first, second):
    in_module("one.py", f"registry.{first}", registry)
    before = dict(registry.queues), dict(registry.routes)
    with pytest.raises(RoutingError, match=r"(?s)'resize' is \w+ twice.*one\.py:1.*two\.py:3"):
        in_module("two.py", f"\n\nregistry.{second}", registry)
    assert (registry.queues, registry.routes) == before


@pytest.mark.parametrize("setting", ["budget", "fleet_limit"])
@pytest.mark.parametrize("value", [0, -1, 1.5, "3", True, 2**31])
def test_a_count_that_is_not_a_whole_number_from_one_is_refused(registry, setting, value):
    with pytest.raises(RoutingError, match=rf"'media' has {setting}=.*test_routing\.py:\d+"):
        registry.add_queue("media", **{"budget": 1, setting: value})
    assert not registry.queues


@pytest.mark.parametrize("value", [5, timedelta(0)])
def test_max_wait_is_a_positive_timedelta(registry, value):
    with pytest.raises(RoutingError, match=r"'media' has max_wait=.*timedelta"):
        registry.add_queue("media", budget=1, max_wait=value)


@pytest.mark.parametrize("name", ["", "1st", "two words", "média", "a\n", "x" * 47, "a.DQ", "a.XQ", None])
def test_a_name_that_cannot_be_a_queues_is_refused(registry, name):
    with pytest.raises(RoutingError, match="cannot be a queue's name"):
        registry.add_queue(name, budget=1)
    with pytest.raises(RoutingError, match="cannot be a queue's name"):
        registry.add_kind("resize", queue=name)


@pytest.mark.parametrize("kind", ["", "a\0", "a\x1eb", "x" * 201, None, print])
def test_a_name_that_cannot_be_a_kind_is_refused(registry, kind):
    with pytest.raises(RoutingError, match="cannot be a kind"):
        registry.add_kind(kind, queue="media")


def test_the_tables_cannot_be_changed_behind_the_checks(registry):
    with pytest.raises(TypeError):
        registry.queues["media"] = None


def test_the_boot_check_reports_every_problem_at_once(registry, broker):
    registry.add_queue("media", budget=1)
    registry.add_queue("idle", budget=1)
    registry.add_kind("strayed", queue="media")
    registry.add_kind("dead", queue="media")
    registry.add_kind("lost", queue="medai")
    with pytest.raises(RoutingError):
        registry.add_kind("dead", queue="media")
    declare(broker, "unrouted", "media")
    declare(broker, "strayed", "idle", on_failure="lots")
    declare(broker, "lost", "medai")

    with pytest.raises(RoutingError) as report:
        registry.check(broker)

    heading, *problems = str(report.value).split("\n- ")
    assert heading == "the routing has 7 problems:"
    expected = [
        ("'dead' is routed twice",),
        ("'unrouted' has no route",),
        ("'strayed' says queue 'idle'", "routed to 'media'"),
        ("on_failure='lots'", "Did you mean 'lost'"),
        ("'medai', which is not declared", "Did you mean 'media'"),
        ("'dead'", "has no actor"),
        ("'idle'", "has no kind"),
    ]
    for problem, phrases in zip(problems, expected, strict=True):
        assert all(phrase in problem for phrase in phrases), problem


def test_an_app_with_no_queue_fails_the_boot_check(registry, broker):
    with pytest.raises(RoutingError, match="no queue is declared"):
        registry.check(broker)


def test_the_check_uses_the_global_broker_and_never_makes_one(registry, broker, monkeypatch):
    monkeypatch.setattr(dramatiq.broker, "global_broker", None)
    with pytest.raises(ConfigurationError, match="set_broker"):
        registry.check()
    dramatiq.set_broker(broker)
    declare(broker, "unrouted", "media")
    with pytest.raises(RoutingError, match="'unrouted' has no route"):
        registry.check()
