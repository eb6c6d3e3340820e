-- The conditions on `hold` are spelt so that no other index can serve the queries that these two are for.

-- Who has a concurrency key, and who is parked behind it.
CREATE INDEX CONCURRENTLY queue_key_turn
    ON dramatiq.queue (kind, concurrency_key, ((claim IS NULL)::integer), priority, run_at)
    WITH (deduplicate_items = off) WHERE concurrency_key IS NOT NULL AND coalesce(hold = 'key', claim IS NOT NULL);

-- A key's ready and parked jobs, lane by lane.
CREATE INDEX CONCURRENTLY queue_key_lane
    ON dramatiq.queue (kind, concurrency_key, queue_name, priority, coalesce(tenant, ''), run_at)
    WITH (deduplicate_items = off) WHERE concurrency_key IS NOT NULL AND coalesce(hold = 'key', state = 'queued');
DROP INDEX CONCURRENTLY dramatiq.queue_concurrency_key;

ALTER TABLE dramatiq.changed_key ADD due timestamptz NOT NULL DEFAULT now();
-- Under a publication FOR ALL TABLES, PostgreSQL refuses to delete from a table with no replica identity.
ALTER TABLE dramatiq.changed_key REPLICA IDENTITY FULL;
CREATE INDEX CONCURRENTLY changed_key_due ON dramatiq.changed_key (queue_name, due) WITH (deduplicate_items = off);
DROP INDEX CONCURRENTLY dramatiq.changed_key_queue;
DROP INDEX CONCURRENTLY dramatiq.changed_key_key;
