-- The last part of a first migration. It takes over the rows that stock dramatiq-pg left, which needs
-- today's routines, and then adds the constraints that those rows did not meet.

UPDATE dramatiq.queue AS job
SET (queue_name, state, mtime, sent_at, run_at, priority, attempt, hold, kind, error_type) = (
    SELECT queue_name, state, mtime, sent_at, run_at, priority, attempt, hold, kind, error_type
    FROM dramatiq.adopted(job)
);

ALTER TABLE dramatiq.queue ALTER kind SET NOT NULL, ALTER state SET NOT NULL;

-- A stock worker that was left running would take jobs without a claim, and nobody could rescue them.
ALTER TABLE dramatiq.queue ADD CONSTRAINT stop_the_dramatiq_pg_workers
    CHECK (state <> 'consumed' OR claim IS NOT NULL);
