import pytest

from tests.cli.in_process import command_fixture  # noqa: F401


@pytest.mark.parametrize(
    "arguments",
    ["--app shop check", "check --app shop", "check --app ./shop.py", "check --app shop:broker"],
)
def test_the_app_option_works_on_either_side_and_beats_the_variable(command, arguments):
    assert command(*arguments.split(), MAINLINE_APP="elsewhere").exit_code == 0


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("", "Pass --app MODULE, or set MAINLINE_APP"),
        ("shpo", "there is no module 'shpo'"),
        ("shpo.jobs", "there is no module 'shpo.jobs'"),
        ("../shop", "is not a module's name"),
        ("json", "sets up no Mainline Jobs broker"),
        ("shop:registry", "sets up no Mainline Jobs broker"),
    ],
)
def test_an_app_that_cannot_be_found_gets_one_line_with_the_fix(command, name, error):
    done = command("check", MAINLINE_APP=name)
    assert done.exit_code == 1
    assert error in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_an_apps_own_missing_import_keeps_its_traceback(command):
    with pytest.raises(ModuleNotFoundError, match="its_missing_dependency"):
        command("check", more="import its_missing_dependency")


def test_a_misspelt_command_gets_the_nearest_one(command):
    assert "Did you mean 'migrate'" in command("migarte").stderr
