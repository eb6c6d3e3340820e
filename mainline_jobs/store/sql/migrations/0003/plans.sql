-- A child's unmet edges. Any query for `status = 'check'` could use the index that this replaces, and under
-- statistics from a quiet time it read the whole of it. No other condition implies this spelling.
CREATE INDEX CONCURRENTLY dependency_awaited ON dramatiq.dependency (child) WHERE coalesce(status <> 'met', false);
DROP INDEX CONCURRENTLY dramatiq.dependency_unmet;
