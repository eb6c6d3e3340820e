import traceback

import pytest

from mainline_middleware import Panic, tame

pytestmark = pytest.mark.dramatiq


def refuse(*_):
    raise SystemExit("no")


ODDITIES = {
    "falsy": {"__bool__": lambda self: False},
    "empty": {"__len__": lambda self: 0},
    "bool": {"__bool__": refuse},
    "str": {"__str__": refuse},
    "repr": {"__repr__": refuse},
    "getattr": {"__getattr__": refuse},
    "getattribute": {"__getattribute__": refuse},
    "class": {"__class__": property(refuse)},
    "notes": {"__notes__": property(refuse)},
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_odd_error_is_retried_and_reported_as_itself(app, oddity):
    odd, reports = type("Odd", (ValueError,), ODDITIES[oddity]), []
    app.actor(lambda message, error: reports.append(error), actor_name="report")

    @app.actor(max_retries=1, min_backoff=1, on_failure="report")
    def work():
        raise odd("text")

    work.send()
    app.settle(4)
    text = "(its __str__ failed)" if oddity == "str" else "text"
    assert reports == [{"type": "Odd", "message": text}] * 2
    assert [isinstance(error, odd) for error in app.outcomes.errors] == [True, True]
    assert (app.count(kind="work", status="error"), len(app.outcomes.dead)) == (2, 1)


def test_an_errors_causes_and_members_can_be_printed_too():
    odd = type("Odd", (Exception,), ODDITIES["getattr"])
    error = ExceptionGroup("outer", [odd("member")])
    error.__cause__ = cause = odd("cause")
    cause.__context__ = error
    assert tame(error) is error
    text = "".join(traceback.format_exception(error))
    assert "Odd: member" in text
    assert "Odd: cause" in text


def test_a_built_in_error_with_an_unprintable_argument_keeps_its_type():
    error = KeyError(type("Key", (), {"__repr__": refuse})())
    assert tame(error) is error
    assert "__str__ failed" in str(error)


def test_an_error_that_cannot_be_mended_becomes_a_panic_that_names_it():
    sealed = type("Sealed", (Exception,), {"__str__": refuse, "__init_subclass__": refuse})
    panic = tame(sealed())
    assert (type(panic), str(panic)) == (Panic, "Sealed: (its __str__ failed)")


def test_an_ordinary_error_is_left_as_it_is():
    own = type("Own", (Exception,), {})
    assert type(tame(own("text"))) is own
