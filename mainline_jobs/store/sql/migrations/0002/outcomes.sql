-- An operator has retried the job, so it runs whatever its max_age.
ALTER TABLE dramatiq.queue ADD forced boolean NOT NULL DEFAULT false;

-- Jobs that a worker could not send at once, because their id or unique key is in an open transaction.
CREATE TABLE dramatiq.postponed (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    queue_name text NOT NULL,
    jobs json NOT NULL,
    first_tried timestamptz NOT NULL DEFAULT now(),
    due timestamptz NOT NULL DEFAULT now()
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500, vacuum_truncate = false);
CREATE INDEX postponed_due ON dramatiq.postponed (queue_name, due);

-- The unique key that the job's latest claim freed. It gets that back if it is returned unstarted.
ALTER TABLE dramatiq.queue ADD freed_key text COLLATE "C";
