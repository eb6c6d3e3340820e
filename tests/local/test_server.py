import os
import shutil
import stat
import subprocess
import sys
from contextlib import closing

import psycopg2
import pytest

from mainline_jobs.local import LocalPostgres, LocalPostgresError, programs, temporary_postgres
from tests.support import wait_until

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root runs the server as another account")


def query(url, statement):
    with closing(psycopg2.connect(url)) as connection, connection, connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


def test_a_temporary_server_is_private_and_durable_and_leaves_nothing(monkeypatch):
    for name, value in {"PGPORT": "1", "PGDATA": "/none", "PGUSER": "x", "PGHOSTADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)

    with temporary_postgres() as server:
        settings = dict(query(server.url, "SELECT name, setting FROM pg_settings"))
        assert settings["listen_addresses"] == ""
        assert settings["server_encoding"] == "UTF8"
        assert settings["max_connections"] == "300"
        assert settings["fsync"] == settings["synchronous_commit"] == "on"
        for folder in (server.socket_dir, server.data_dir):
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700

        url = server.url
        query(url, "CREATE TABLE kept AS SELECT 7")
        server.stop("immediate")
        with pytest.raises(psycopg2.OperationalError):
            psycopg2.connect(url)
        server.start()
        assert query(url, "TABLE kept") == [(7,)]

    assert not server.folder.exists()
    assert not server.socket_dir.exists()


def test_a_long_path_with_shell_characters_works():
    with temporary_postgres() as outer:  # For a folder that root's server account can reach.
        folder = outer.folder / ("my project " * 15) / "it's $HOME & é"
        with LocalPostgres(folder) as server:
            assert query(server.url, "SHOW data_directory") == [(str(folder / "postgres" / "data"),)]
        assert not (server.data_dir / "postmaster.pid").exists()


@as_root
def test_data_goes_elsewhere_when_the_servers_account_cannot_reach_the_folder(tmp_path):
    tmp_path.chmod(0o700)
    server = LocalPostgres(tmp_path / ".mainline")
    try:
        with server:
            query(server.url, "CREATE TABLE kept AS SELECT 7")
        with LocalPostgres(tmp_path / ".mainline") as again:
            assert query(again.url, "TABLE kept") == [(7,)]
        assert not server.data_dir.is_relative_to(tmp_path)
        assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700
    finally:
        shutil.rmtree(server.data_dir.parent)


def test_a_socket_folder_that_others_can_enter_is_refused(tmp_path):
    server = LocalPostgres(tmp_path / "db")
    server.socket_dir.mkdir()
    server.socket_dir.chmod(0o755)
    try:
        with pytest.raises(LocalPostgresError, match="must be private"):
            server.start()
    finally:
        shutil.rmtree(server.socket_dir, ignore_errors=True)


def test_missing_server_programs_are_reported_with_how_to_install_them(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "PACKAGED", ())
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(LocalPostgresError, match="apt install postgresql"):
        LocalPostgres(tmp_path / "db").start()


def test_a_killed_process_leaves_no_server_behind():
    program = """
from mainline_jobs.local import temporary_postgres
with temporary_postgres() as server:
    print(server.folder, flush=True)
    input()
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe, text=True) as owner:
        server = LocalPostgres(owner.stdout.readline().strip())
        assert query(server.url, "SELECT 1") == [(1,)]
        owner.kill()

    wait_until(lambda: not server.folder.exists(), timeout=60)
    assert not server.socket_dir.exists()
