-- A job is in one of the first four, so its state costs one entry however many states there are.

-- By kind, so that a kind which is paused, over its rate or unknown to a worker is not read at all.
CREATE INDEX queue_ready ON dramatiq.queue (queue_name, kind, priority, run_at)
    WITH (deduplicate_items = off) WHERE state = 'queued' AND hold IS NULL;
CREATE INDEX queue_held ON dramatiq.queue (hold, queue_name, run_at)
    WITH (deduplicate_items = off) WHERE hold IS NOT NULL;
CREATE INDEX queue_running_or_dead ON dramatiq.queue (state, queue_name, cancelled, mtime)
    WITH (deduplicate_items = off) WHERE state IN ('consumed', 'rejected');
CREATE INDEX queue_done ON dramatiq.queue (mtime) WHERE state = 'done';

CREATE UNIQUE INDEX queue_unique_key ON dramatiq.queue (kind, unique_key) WHERE unique_key IS NOT NULL;
CREATE INDEX queue_concurrency_key ON dramatiq.queue (kind, concurrency_key, hold, priority, run_at)
    WHERE concurrency_key IS NOT NULL AND state IN ('queued', 'consumed');

-- Not deduplicated, or scans go on visiting the deleted rows of a merged entry.
CREATE INDEX changed_key_key ON dramatiq.changed_key (kind, key) WITH (deduplicate_items = off);
