import dramatiq
import pytest

from mainline_jobs import encoding
from mainline_jobs.masking.run import RunMask

SECRET = "hunter2hunter2"


@pytest.mark.parametrize(
    ("args", "kwargs", "rules", "is_secret"),
    [
        ([7, SECRET, [SECRET]], {}, [], False),
        ([7, SECRET], {}, ["#1"], True),
        ([[{"password": SECRET}]], {}, [], True),
        ([f"amqp://shop:{SECRET}@broker"], {}, [], True),
        ([7], {"token": SECRET}, [], True),
    ],
)
def test_a_secret_is_found_wherever_a_message_has_it(args, kwargs, rules, is_secret):
    stored = encoding.encode_message(dramatiq.Message("work", "charge", args, kwargs, {}))
    assert (SECRET not in RunMask(stored, rules).text(f"{SECRET} was refused")) == is_secret


def test_a_job_with_plain_arguments_still_learns_its_steps_secrets():
    mask = RunMask(encoding.encode_message(dramatiq.Message("work", "charge", [7], {}, {})), [])
    mask.note_step("run", "token", f'"{SECRET}"')
    assert SECRET not in mask.text(f"{SECRET} was refused")
