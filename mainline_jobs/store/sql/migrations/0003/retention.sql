-- How long each queue's finished jobs are kept, for the queues that have ever said. A row outlasts its queue's
-- declaration, since the jobs do.
CREATE TABLE dramatiq.retention (
    queue_name text COLLATE "C" PRIMARY KEY,
    -- The longest that any deploy asks for, and whether one of them leaves it to `Timings.keep`.
    keep interval,
    or_default boolean NOT NULL,
    -- NULL if dead jobs stay.
    keep_dead interval
);

-- So that pruning one queue does not walk past the jobs that another keeps for longer. No other condition implies
-- this spelling. The index costs each job about 1.2 µs of the database's CPU and 75 bytes of WAL.
CREATE INDEX CONCURRENTLY queue_done_by_queue ON dramatiq.queue (queue_name, mtime) WHERE coalesce(state = 'done', false);
