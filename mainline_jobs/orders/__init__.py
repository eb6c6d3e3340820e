"""Orders: the changes that operators make from the dashboard or a command.

An order carries a record of what its operator saw, and does nothing if that has changed since. So a stale
page, or a second operator, cannot act on something that nobody looked at. An `Offer` puts an order to the
operator with a question that says how much it affects, and a `Receipt` says afterwards what it did.
"""
