-- `unique_key` now stays on a job that starts, and several rows may have one until they are folded.
-- functions/version_2.sql drops the unique index. Nothing uses `freed_key` any more.
CREATE INDEX CONCURRENTLY queue_unstarted_key ON dramatiq.queue (kind, unique_key, sent_at)
    WITH (deduplicate_items = off) WHERE unique_key IS NOT NULL AND started_at IS NULL;

-- Notes and unchecked edges by time, so that a scan can start after the dead entries. The older indexes by priority are
-- for a backlog. The collation chooses between them: a query that names "C" can use only these.
CREATE INDEX CONCURRENTLY changed_parent_by_time ON dramatiq.changed_parent (queue_name COLLATE "C", noted_at)
    WITH (deduplicate_items = off);
CREATE INDEX CONCURRENTLY dependency_unchecked_by_time ON dramatiq.dependency (queue_name COLLATE "C", noted_at)
    WITH (deduplicate_items = off) WHERE status = 'check';
