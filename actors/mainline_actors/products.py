"""Imports products from a JSON file: [{"id": "app-1", "name": "Notes", "price": 4.99}, ...]."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from psycopg2.extras import execute_values

from mainline_actors.routing import actor, broker
from mainline_actors.signing import signing_provision
from mainline_actors.storage import transaction

PRODUCT_ID = re.compile(r"[\w.-]{1,200}")
PRICE = re.compile(r"[0-9]{1,10}(\.[0-9]{1,2})?")


class BadProductFile(ValueError):
    """The file needs correcting, so trying again is no use."""


class Product(NamedTuple):
    id: str
    name: str
    price: Decimal


@actor(throws=BadProductFile, max_retries=3)
def product_import(path: str) -> None:
    """Add or update every product in the file, or none, and have each one provisioned."""
    products = read_products(Path(path))
    with transaction() as db, broker.using(db.connection):
        execute_values(
            db,
            """
            INSERT INTO mainline.products VALUES %s
            ON CONFLICT (id) DO UPDATE SET name = excluded.name, price = excluded.price
            """,
            sorted(products),  # Two imports that lock rows in the same order cannot deadlock.
        )
        broker.enqueue_many(
            signing_provision.message_with_options(args=(id,), unique_key=id, concurrency_key=id)
            for id, _, _ in sorted(products)
        )


def read_products(path: Path) -> list[Product]:
    try:
        entries = json.loads(path.read_bytes(), parse_float=Decimal)
    except ValueError as error:
        raise BadProductFile(f"{path} is not JSON in UTF-8: {error}") from error
    if not isinstance(entries, list):
        raise BadProductFile(f'{path} must hold a list: [{{"id": ..., "name": ..., "price": ...}}, ...]')
    products: dict[str, Product] = {}
    for number, entry in enumerate(entries, 1):
        where = f"{path}, product {number}"
        product = _product(entry, where)
        if products.setdefault(product.id, product) != product:
            raise BadProductFile(f"{where}: id {product.id!r} appears earlier with other values. Keep one.")
    return list(products.values())


def _product(entry: object, where: str) -> Product:
    match entry:
        case {"id": id, "name": name, "price": price}:
            if type(id) not in (str, int) or not PRODUCT_ID.fullmatch(str(id)):
                raise BadProductFile(f"{where}: id {id!r} must be letters, digits, '.', '-' or '_'.")
            if not isinstance(name, str) or not name.strip() or re.search("[\0\ud800-\udfff]", name):
                raise BadProductFile(f"{where}: name {name!r} must be text, and not blank.")
            if not PRICE.fullmatch(str(price)):
                raise BadProductFile(f"{where}: price '{price}' must be written like 1234.56.")
            return Product(str(id), name, Decimal(price))
    raise BadProductFile(f'{where} must be an object with "id", "name" and "price".')
