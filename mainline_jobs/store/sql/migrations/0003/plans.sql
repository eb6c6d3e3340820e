-- An index of each child's unmet edges. The planner could use the old one for any query on `status = 'check'`, and with
-- statistics from a quiet time it read all of it. Only a query with this exact `coalesce` can use the new one.
CREATE INDEX CONCURRENTLY dependency_awaited ON dramatiq.dependency (child) WHERE coalesce(status <> 'met', false);
DROP INDEX CONCURRENTLY dramatiq.dependency_unmet;
