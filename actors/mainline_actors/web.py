"""The app's small API. It has no log-in, so the Procfile keeps it on loopback."""

from flask import Flask
from flask.typing import ResponseReturnValue

from mainline_actors.products import PRODUCT_ID
from mainline_actors.storage import transaction
from mainline_actors.widgetcraft import start_publish
from mainline_middleware import HttpMetrics, metrics_app

app = Flask(__name__, static_folder=None)
app.wsgi_app = HttpMetrics(app.wsgi_app)  # type: ignore[method-assign]


@app.get("/api/v1/products/<id>")
def product(id: str) -> ResponseReturnValue:
    if PRODUCT_ID.fullmatch(id):
        with transaction() as db:
            db.execute("SELECT name, price FROM mainline.products WHERE id = %s", (id,))
            for name, price in db:
                return {"id": id, "name": name, "price": price}
    return {"error": f"There is no product {id!r}."}, 404


@app.post("/api/v1/widgets/<int:id>/publish")
def publish(id: int) -> ResponseReturnValue:
    with transaction() as db:
        release_id = start_publish(db, id)
    if release_id is None:
        return {"error": f"There is no widget {id}."}, 404
    return {"release_id": release_id}, 202


@app.get("/metrics")
def metrics() -> ResponseReturnValue:
    return metrics_app()
