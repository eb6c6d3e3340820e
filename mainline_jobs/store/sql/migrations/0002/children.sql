-- The child's priority, and when the edge last became 'check'.
ALTER TABLE dramatiq.dependency
    ADD priority integer NOT NULL DEFAULT 0,
    ADD noted_at timestamptz NOT NULL DEFAULT now();
CREATE INDEX CONCURRENTLY dependency_unchecked ON dramatiq.dependency (queue_name, priority, noted_at)
    WITH (deduplicate_items = off) WHERE status = 'check';
-- The only index by parent, so that a plan made for a small table cannot choose a worse one.
CREATE INDEX CONCURRENTLY dependency_by_parent
    ON dramatiq.dependency (parent, ((status = 'met')::integer), queue_name, priority) WITH (deduplicate_items = off);
DROP INDEX CONCURRENTLY dramatiq.dependency_parent;
DROP INDEX CONCURRENTLY dramatiq.dependency_to_check;

-- News for a queue about the parents of its jobs: they are done, were discarded undone, or were sent and
-- matched a unique key. `priority` is that of their most urgent child there. Steps add two more:
-- jobs that were called have 'failed', and a 'waiter' is a job whose own wait may be over.
CREATE TABLE dramatiq.changed_parent (
    queue_name text NOT NULL,
    priority integer NOT NULL,
    change text NOT NULL,
    parents uuid[] NOT NULL,
    noted_at timestamptz NOT NULL DEFAULT clock_timestamp()
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);
ALTER TABLE dramatiq.changed_parent REPLICA IDENTITY FULL;
CREATE INDEX changed_parent_next ON dramatiq.changed_parent (queue_name, priority, noted_at)
    WITH (deduplicate_items = off);

-- Done jobs that have been pruned or discarded, so that `after` one of them goes on. A row has eight bytes
-- for each of the jobs that were removed together and whose ids start alike.
CREATE TABLE dramatiq.was_done (
    id_prefix text COLLATE "C" NOT NULL,
    marks bytea NOT NULL,
    removed_at timestamptz NOT NULL DEFAULT now()
);
ALTER TABLE dramatiq.was_done REPLICA IDENTITY FULL;
CREATE INDEX was_done_prefix ON dramatiq.was_done (id_prefix);
CREATE INDEX was_done_removed ON dramatiq.was_done (removed_at);

CREATE INDEX CONCURRENTLY duplicate_job ON dramatiq.duplicate (job);
