ALTER TABLE dramatiq.queue ADD tenant text COLLATE "C";
ALTER TABLE dramatiq.attempt ADD tenant text COLLATE "C";

-- The ready jobs, lane by lane. A lane is one kind's jobs at one priority for one tenant.
CREATE INDEX CONCURRENTLY queue_lane ON dramatiq.queue (queue_name, kind, priority, coalesce(tenant, ''), run_at)
    WITH (deduplicate_items = off) WHERE state = 'queued' AND hold IS NULL;
DROP INDEX CONCURRENTLY dramatiq.queue_ready;

-- Finds a tenant that has just got a ready job without a walk past all the others.
CREATE INDEX CONCURRENTLY queue_tenant_arrival ON dramatiq.queue (queue_name, mtime)
    WITH (deduplicate_items = off) WHERE state = 'queued' AND hold IS NULL AND tenant IS NOT NULL;

CREATE INDEX CONCURRENTLY queue_tenant_running ON dramatiq.queue (queue_name, tenant, mtime)
    WITH (deduplicate_items = off) WHERE claim IS NOT NULL AND tenant IS NOT NULL;

-- A tenant's starts are stored under the kind and the tenant together, and tenants come and go.
ALTER TABLE dramatiq.rate_start ADD expires_at timestamptz;
CREATE INDEX CONCURRENTLY rate_start_expiry ON dramatiq.rate_start (expires_at) WHERE expires_at IS NOT NULL;
