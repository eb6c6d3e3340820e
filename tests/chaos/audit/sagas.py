"""An order is shipped or it is undone, whatever fails and whenever it is cancelled."""

SHIPPED = ["charge", "reserve", "ship"]
UNDONE = ([], ["charge", "refund"], ["charge", "reserve", "refund", "release"])


def orders(history):
    """Each order that was sent, with its entries in the order in which they were written."""
    booked = {id: entries for entry in history.events["bookings"] for id, entries in entry["rows"].items()}
    return [(job, booked.get(id, [])) for id, job in history.sent.items() if "fate" in job]


def balance(history):
    """Each order was charged, reserved and shipped once, or else all that it did was undone once."""
    for job, entries in orders(history):
        if entries != SHIPPED and entries not in UNDONE:
            yield f"{job['kind']} {job['id']} ({job['fate']}) booked {entries}"


def order_fate(history):
    """An order is shipped exactly when nothing stopped it, and is then done.

    The balance alone would be met by refunding everything.
    """
    for job, entries in orders(history):
        id, meant = job["id"], job["fate"] == "shipped"
        if "ship" in entries and not (meant and history.states.get(id) == "done"):
            yield f"{job['kind']} {id} ({job['fate']}) was shipped, and is {history.states.get(id)}"
        elif "ship" not in entries and meant and id not in history.called_off:
            yield f"{job['kind']} {id} was not shipped, though nothing stopped it"


CHECKS = (balance, order_fate)
