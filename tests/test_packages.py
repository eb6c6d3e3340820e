import importlib
import sys
from contextlib import suppress

import dramatiq
import pytest

from mainline_jobs import Broker, Registry, RoutingError

OURS = "from mainline_jobs import actor\n@actor\ndef {}(): ...\n"


@pytest.fixture
def registry():
    registry = Registry()
    registry.add_queue("billing", budget=1)
    return registry


@pytest.fixture
def broker(registry, monkeypatch, tmp_path):
    modules = {
        "store/__init__.py": "",
        "store/billing/__init__.py": OURS.format("charge"),
        "store/billing/refunds.py": "import dramatiq\n@dramatiq.actor\nasync def refund(): ...\n",
        "store/billing/test_refunds.py": OURS.format("only_in_a_test"),
        "store/billing/models.py": "",
        "store/billing_old.py": OURS.format("archive"),
    }
    for name, source in modules.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(dramatiq.broker, "global_broker", broker := Broker(registry=registry))
    yield broker
    for name in [name for name in sys.modules if name.partition(".")[0] == "store"]:
        del sys.modules[name]


def test_one_call_routes_every_actor_of_a_package_and_no_other(registry, broker):
    registry.add_package("store.billing", queue="billing")
    importlib.import_module("store.billing.refunds")
    registry.check(broker)
    assert {name: one.queue_name for name, one in broker.actors.items()} == {
        "charge": "billing",
        "refund": "billing",
    }
    with pytest.raises(RoutingError, match="'archive' has no queue"):
        importlib.import_module("store.billing_old")


def test_a_package_may_be_routed_after_its_actors_are_declared(registry, broker):
    registry.add_kind("charge", queue="billing")
    refunds = importlib.import_module("store.billing.refunds")
    registry.add_package("store.billing.refunds", queue="billing")
    assert refunds.refund.queue_name == "billing"


@pytest.mark.parametrize(
    "again",
    [
        lambda registry: registry.add_kind("charge", queue="billing"),
        lambda registry: registry.add_package("store", queue="billing"),
        lambda registry: registry.add_package("store.billing", queue="billing"),
    ],
)
@pytest.mark.parametrize("imported", [False, True])
def test_a_package_is_no_default_so_a_second_route_fails(registry, broker, again, imported):
    registry.add_package("store.billing", queue="billing")
    if imported:
        importlib.import_module("store.billing")
        with pytest.raises(RoutingError, match="is routed twice"):
            again(registry)
    else:
        with suppress(RoutingError):  # Some can be told only once the actor is declared.
            again(registry)
        with suppress(RoutingError):
            importlib.import_module("store.billing")
    assert "is routed twice" in registry.problems(broker)[0]


@pytest.mark.parametrize("excluded", ["refund", "store.billing.refunds"])
def test_what_is_excluded_needs_a_route_of_its_own(registry, broker, excluded):
    registry.add_package("store.billing", queue="billing", exclude=[excluded])
    importlib.import_module("store.billing.refunds")
    with pytest.raises(RoutingError, match="'refund' has no route"):
        registry.check(broker)
    registry.add_kind("refund", queue="billing")
    registry.check(broker)


def test_the_boot_check_finds_actors_of_a_package_that_the_worker_would_not_know(registry, broker):
    registry.add_package("store.billing", queue="billing")
    with pytest.raises(RoutingError, match=r"package 'store\.billing'.* has no actor"):
        registry.check(broker)
    importlib.import_module("store.billing")
    with pytest.raises(
        RoutingError, match=r"1 problem.*\n.*'store\.billing\.refunds', which is not imported"
    ):
        registry.check(broker)


def test_a_list_routes_each_kind_once(registry):
    registry.add_kinds(["charge", "refund"], queue="billing")
    assert list(registry.routes) == ["charge", "refund"]
    with pytest.raises(RoutingError, match="'refund' is routed twice"):
        registry.add_kinds(["refund"], queue="billing")
    with pytest.raises(RoutingError, match="a list of names"):
        registry.add_kinds("void", queue="billing")


@pytest.mark.parametrize(
    ("kind", "formerly", "refusal"),
    [
        ("bill", [], "'bill' is routed twice:\n  to 'billing' as a former name of 'charge'"),
        ("invoice", ["bill"], "'bill' is routed twice"),
        ("invoice", ["charge"], "'charge' is routed twice"),
        ("invoice", ["invoice"], "the name 'invoice' twice"),
        ("invoice", "collect", "a list of names"),
        ("invoice", [""], "cannot be a kind"),
    ],
)
def test_a_name_belongs_to_one_kind(registry, kind, formerly, refusal):
    registry.add_kind("charge", queue="billing", formerly=["bill"])
    with pytest.raises(RoutingError, match=refusal):
        registry.add_kind(kind, queue="billing", formerly=formerly)
