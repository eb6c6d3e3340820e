ALTER TABLE dramatiq.queue ADD tenant text COLLATE "C";

CREATE INDEX CONCURRENTLY queue_ready_by_tenant ON dramatiq.queue (queue_name, kind, priority, tenant, run_at)
    WITH (deduplicate_items = off) WHERE state = 'queued' AND hold IS NULL AND tenant IS NOT NULL;
