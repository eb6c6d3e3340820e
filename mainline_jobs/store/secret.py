"""The database's copy of which arguments are secret, for tools that run without the app."""

import json
from collections.abc import Mapping, Sequence

from mainline_jobs.store.connection import Connection


def publish_secrets(connection: Connection, rules: Mapping[str, Sequence[str]]) -> None:
    """Replace these kinds' rules, and leave other kinds' alone."""
    connection.query(
        """
        INSERT INTO dramatiq.secret AS old (kind, rules)
        SELECT key, ARRAY(SELECT json_array_elements_text(value)) FROM json_each(%s)
        WHERE json_array_length(value) > 0 OR key IN (SELECT kind FROM dramatiq.secret)
        ORDER BY key
        ON CONFLICT (kind) DO UPDATE SET rules = excluded.rules WHERE old.rules <> excluded.rules
        """,
        [json.dumps(rules)],
    )
