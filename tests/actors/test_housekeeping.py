from mainline_actors.housekeeping import stale_task_check, trunk_import


def test_only_open_tasks_left_for_two_weeks_go_stale(mainline, database):
    database.query(
        """
        INSERT INTO mainline.tasks (title, state, touched_at) VALUES
        ('left', 'open', now() - interval '15 days'),
        ('fresh', 'open', now() - interval '13 days'),
        ('finished', 'closed', now() - interval '15 days')
        """
    )
    stale_task_check()
    states = dict(database.query("SELECT title, state FROM mainline.tasks"))
    assert states == {"left": "stale", "fresh": "open", "finished": "closed"}


def test_each_commit_is_imported_once(mainline, database):
    log = mainline.folder / "trunk.log"
    log.write_text("aaa First\n")
    trunk_import()
    log.write_text("bbb Don't quote 100%\naaa First\n")
    trunk_import()
    assert sorted(database.query("TABLE mainline.commits")) == [("aaa", "First"), ("bbb", "Don't quote 100%")]
