-- How long each queue's finished jobs are kept. Only a queue that has ever declared `keep` or `keep_dead` has a row.
-- The row stays when the queue is no longer declared, because its jobs do.
CREATE TABLE dramatiq.retention (
    queue_name text COLLATE "C" PRIMARY KEY,
    -- The longest `keep` that any deploy declares. `or_default` means that some deploy declares none, so `Timings.keep`
    -- applies if it is longer.
    keep interval,
    or_default boolean NOT NULL,
    -- NULL if dead jobs are never pruned.
    keep_dead interval
);

-- With this index, pruning one queue does not scan the jobs that another keeps for longer. The `coalesce` keeps the
-- planner from choosing it for any query that does not spell its condition the same way.
CREATE INDEX CONCURRENTLY queue_done_by_queue ON dramatiq.queue (queue_name, mtime) WHERE coalesce(state = 'done', false);
