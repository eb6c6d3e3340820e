-- The last part of a first migration. It converts the rows that dramatiq-pg left, which needs the present routines, and
-- then adds the constraints that those rows did not meet.

UPDATE dramatiq.queue AS job
SET (queue_name, state, mtime, sent_at, run_at, priority, attempt, hold, kind, error_type) = (
    SELECT queue_name, state, mtime, sent_at, run_at, priority, attempt, hold, kind, error_type
    FROM dramatiq.adopted(job)
);

ALTER TABLE dramatiq.queue ALTER kind SET NOT NULL, ALTER state SET NOT NULL;

-- A dramatiq-pg worker that was left running would take jobs without a claim, and no rescue could find them.
ALTER TABLE dramatiq.queue ADD CONSTRAINT stop_the_dramatiq_pg_workers
    CHECK (state <> 'consumed' OR claim IS NOT NULL);
