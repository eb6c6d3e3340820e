import json
from decimal import Decimal

import pytest

from mainline_actors.products import BadProductFile, product_import, read_products

NOTES = {"id": "notes", "name": "Notizen für Café", "price": 4.1}


def test_an_import_adds_and_updates_products_and_provisions_each_once(mainline, database):
    path = mainline.folder / "products.json"
    path.write_text(json.dumps([NOTES, {"id": "app-1", "name": "Renamed", "price": "2"}]))
    product_import(str(path))
    product_import(str(path))

    assert database.query("SELECT * FROM mainline.products WHERE name !~ '^Sample' ORDER BY id") == [
        ("app-1", "Renamed", Decimal(2)),
        ("notes", "Notizen für Café", Decimal("4.10")),
    ]
    database.query("SELECT dramatiq.release_held('signing', '-infinity')")  # As its worker would.
    assert database.query("SELECT kind, unique_key FROM dramatiq.job ORDER BY 2") == [
        ("signing_provision", "app-1"),
        ("signing_provision", "notes"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_editors_read_the_same(tmp_path, encoding):
    path = tmp_path / "products.json"
    path.write_text(json.dumps([NOTES], ensure_ascii=False, indent=1), encoding=encoding, newline="\r\n")
    assert read_products(path) == [("notes", "Notizen für Café", Decimal("4.1"))]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[{", "is not JSON"),
        (json.dumps(NOTES), "must hold a list"),
        (json.dumps([NOTES, {"id": "x"}]), 'product 2 must be an object with "id"'),
        (json.dumps([NOTES | {"id": None}]), "id None"),
        (json.dumps([NOTES | {"name": "a\0b"}]), "must be text"),
        (json.dumps([NOTES | {"price": "4,10"}]), "price '4,10'"),
        (json.dumps([NOTES | {"price": 1.234}]), "price '1.234'"),
        (json.dumps([NOTES, NOTES | {"price": 5}]), "appears earlier"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    path = tmp_path / "products.json"
    path.write_text(content)
    with pytest.raises(BadProductFile, match=cause):
        read_products(path)
