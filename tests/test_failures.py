import traceback

from mainline_jobs import failures


def raised(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error


def divide(a, b, c):
    return a / b / c


def refuse(text):
    raise ValueError(text)


def wrap(text):
    try:
        refuse(text)
    except ValueError as error:
        raise KeyError("outer") from error


def test_a_failure_has_its_own_traceback_after_others_at_the_same_line():
    calls = [(refuse, "a"), (refuse, "b"), (divide, 1, 0, 1), (divide, 1, 1, 0), (wrap, "c"), (wrap, "d")]
    for call in calls * 2:
        error = raised(*call)
        assert failures.describe(error).traceback == "".join(traceback.format_exception(error))
