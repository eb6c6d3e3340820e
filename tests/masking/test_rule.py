import inspect
import json
from random import Random

import pytest

from mainline_jobs.masking import Mask
from mainline_jobs.masking.run import RunMask
from mainline_jobs.secret import RULES, rules_for
from tests.masking.quoting import ENCODINGS, ESCAPINGS, generate, given_away


def mask_of(*args, **kwargs):
    return Mask({"actor_name": "job", "args": list(args), "kwargs": kwargs, "options": {}}, {}, (), True)


@pytest.mark.parametrize("seed", range(3))
def test_no_four_characters_of_a_secret_are_left_however_it_is_quoted_and_cut(seed):
    random = Random(seed)
    for case in (generate(random) for _ in range(500)):
        shown = mask_of(password=case.secret).text(f"αβγ: {case.quoted} (δεζ)")
        assert (shown[:3], shown[-4:]) == ("αβγ", "δεζ)"), case
        assert not given_away(case, shown, 4), (case, shown)


def test_a_whole_secret_leaves_the_same_text_as_any_other_under_every_two_escapings():
    random = Random(0)
    for first in ESCAPINGS.values():
        for second in ESCAPINGS.values():
            for _ in range(3):
                secret = f"Q7{generate(random).secret}7Q"
                shown = mask_of(password=secret).text(second(first(secret)))
                # Only the quotes around it, of which an escaping may choose either sort.
                others = ("Z", "Z Z", "Z'Z", 'Z"Z', "Z'\"Z")
                frames = [second(first(other)) for other in others]
                allowed = {
                    f"{frame[: frame.index('Z')]}********{frame[frame.rindex('Z') + 1 :]}" for frame in frames
                }
                assert shown in allowed, secret


@pytest.mark.parametrize(
    ("secret", "error", "shown"),
    [
        ("Xk9#2", "mysql -uroot -pXk9#2 failed", "mysql -uroot -p******** failed"),
        ("tiger", "mysql -ptiger failed", "mysql -p******** failed"),
        (
            "correct horse",
            "input_value={'a': 1, 'word': 'co...se'}",
            "input_value={'a': 1, 'word': '********...********'}",
        ),
        ("4111 1111 1111 1234", "card 4111111111111234, ending 1234", "card ********, ending ********"),
        ("sesame-open", "SESAME_OPEN is unknown", "******** is unknown"),
        ("hunter2!", "Basic " + ENCODINGS["basic"]("hunter2!"), "Basic YW5uOmh1********"),
        ("100", "100 is over 1000", "******** is over 1000"),
        ("name", "no username or names", "no username or names"),
        ("information-desk", "the formal notion", "the formal notion"),
    ],
)
def test_only_the_secret_is_hidden(secret, error, shown):
    assert mask_of(password=secret).text(error) == shown


def test_a_secret_is_hidden_however_many_its_job_has():
    random = Random(0)
    items = [{"password": random.randbytes(8).hex()} for _ in range(1500)]
    assert mask_of(items).text(f"refused <{items[-1]['password']}>") == "refused <********>"


def test_a_name_keeps_a_word_that_a_secret_also_has():
    mask = mask_of(token="approval-x8Fq2Lw9")
    assert [mask.name(name) for name in ("approval", "use x8Fq2L")] == ["approval", "use ********"]


def test_a_workers_own_rules_hold_for_a_message_that_has_none_and_a_former_name():
    stored = json.dumps({"actor_name": "former", "args": ["x8Fq2Lw9"], "kwargs": {}, "options": {}})
    assert RunMask(stored, ["#0"]).text("refused x8Fq2Lw9") == "refused ********"


def test_the_password_of_a_url_is_a_secret_on_its_own():
    assert mask_of("postgres://me:p%40ss-9@db/shop").text("bad password p@ss-9") == "bad password ********"


@pytest.mark.parametrize("value", ["x8Fq2Lw9", 48213957])
@pytest.mark.parametrize("by_place", [False, True])
@pytest.mark.parametrize(
    ("name", "declared", "declared_since", "shows"),
    [
        ("password", [], [], False),
        ("token", [], [], False),
        ("apikey", [], [], False),
        ("privateKey", [], [], False),
        ("pin", ["pin"], [], False),
        ("cache_key", ["cache_key"], [], False),
        ("cache_key", [], ["cache_key", "#0"], False),
        ("cache_key", [], [], True),
    ],
)
def test_only_a_plain_keys_value_shows_in_an_argument_that_repeats_it(
    name, declared, declared_since, shows, by_place, value
):
    parameters = [inspect.Parameter(one, inspect.Parameter.POSITIONAL_OR_KEYWORD) for one in (name, "again")]
    args, kwargs = ([value, value], {}) if by_place else ([], {name: value, "again": value})
    options = {RULES: rules_for(declared, parameters)}
    message = {"actor_name": "job", "args": args, "kwargs": kwargs, "options": options}
    mask = Mask(message, {"job": declared_since}, (), True)
    shown = [mask.message, mask.text(f"refused {value}"), mask.result([value])]
    assert [str(one).count(str(value)) for one in shown] == [shows] * 3


def test_what_an_ordinary_argument_shows_of_a_key_or_a_part_of_a_secret_is_left():
    mask = mask_of("ORD-1", {"customer": "acme-ltd"}, cache_key="ORD-1", token="acme-ltd/x8Fq2Lw9")
    assert mask.message["args"] == ["ORD-1", {"customer": "acme-ltd"}]
    assert mask.message["kwargs"] == {"cache_key": "********", "token": "********"}
    assert mask.name("approval-ORD-1") == "approval-ORD-1"
    assert mask.text("ORD-1 of acme-ltd: acme-ltd/x8Fq") == "ORD-1 of acme-ltd: ********"


def test_an_ordinary_argument_that_only_quotes_a_secret_does_not_give_it_away():
    mask = mask_of(json.dumps({"login": 'a"b/x8Fq2'}), password='a"b/x8Fq2')
    assert mask.message["args"] == ['{"login": "********"}']
    assert mask.text("got x8Fq2") == "got ********"


def test_an_error_that_is_nothing_but_the_secret_is_not_a_callbacks_ordinary_argument():
    subject = {"message_id": "00000000-0000-0000-0000-000000000000", "actor_name": "job", "options": {}}
    mask = mask_of(
        subject | {"args": [], "kwargs": {"token": "x8Fq2Lw9"}}, {"type": "E", "message": "x8Fq2Lw9"}
    )
    assert "x8Fq" not in str(mask.message)


@pytest.mark.parametrize("name", ["idempotency_key", "Idempotency-Key", "idempotencyKey", "idempotencykey"])
def test_an_idempotency_key_is_no_secret(name):
    assert mask_of(**{name: "ORD-1"}).message["kwargs"] == {name: "ORD-1"}
