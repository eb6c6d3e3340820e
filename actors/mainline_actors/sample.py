"""Creates the app's tables with a little made-up data in them: `python -m mainline_actors.sample`."""

from pathlib import Path

from mainline_actors.storage import create_tables, files_folder, transaction

ICON = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2"><circle cx="1" cy="1" r="1"/></svg>\n'
FILES = {
    "uploads/icon.svg": ICON,
    "uploads/style.css": ".clock { font-variant-numeric: tabular-nums; }\n",
    "trunk.log": "2b1f6c0 Show seconds on the clock\n9d04e7a Add the clock widget\n",
}


def load(url: str | None = None, folder: Path | None = None) -> None:
    """Rows and files that exist are left as they are."""
    with transaction(url) as db:
        create_tables(db)
        db.execute(
            """
            INSERT INTO mainline.products SELECT 'app-' || n, 'Sample app ' || n, n - 0.01
            FROM generate_series(1, 5) AS n ON CONFLICT DO NOTHING;
            INSERT INTO mainline.widgets VALUES (1, 'Clock') ON CONFLICT DO NOTHING;
            INSERT INTO mainline.assets VALUES (1, 1, 'uploads/icon.svg'), (2, 1, 'uploads/style.css')
            ON CONFLICT DO NOTHING
            """
        )
    for name, content in FILES.items():
        path = (folder or files_folder()) / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)


if __name__ == "__main__":
    load()
