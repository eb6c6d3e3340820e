-- `overlap` is not part of `spec`, in which version 1 refuses any field that it does not know. NULL means true.
-- A tick that is due but cannot be sent is left alone until `held_until`, so that it holds up no other.
ALTER TABLE dramatiq.schedule ADD overlap boolean, ADD held_until timestamptz, ADD error text;
CREATE INDEX schedule_queue ON dramatiq.schedule (queue_name);

-- Schedules made by broker.schedules.set. They have a table of their own because a worker of version 1
-- deletes every row of `schedule` that its code does not declare.
CREATE TABLE dramatiq.stored_schedule (
    name text COLLATE "C" PRIMARY KEY,
    kind text COLLATE "C" NOT NULL,
    -- NULL to follow the kind's route.
    queue_name text COLLATE "C",
    tenant text COLLATE "C",
    message text NOT NULL,
    spec jsonb NOT NULL,
    overlap boolean NOT NULL,
    set_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    next_tick timestamptz NOT NULL,
    held_until timestamptz,
    due_at timestamptz GENERATED ALWAYS AS (greatest(next_tick, held_until)) STORED,
    last_tick timestamptz,
    last_job uuid,
    error text
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX stored_schedule_routed ON dramatiq.stored_schedule (kind, due_at)
    WITH (deduplicate_items = off) WHERE queue_name IS NULL;
CREATE INDEX stored_schedule_pinned ON dramatiq.stored_schedule (queue_name, due_at)
    WITH (deduplicate_items = off) WHERE queue_name IS NOT NULL;
CREATE INDEX stored_schedule_tenant ON dramatiq.stored_schedule (tenant) WHERE tenant IS NOT NULL;

-- Where a declared schedule stood when the last worker that knew its kind left, in case that was a restart.
CREATE TABLE dramatiq.lapsed_schedule (
    kind text PRIMARY KEY,
    spec jsonb NOT NULL,
    next_tick timestamptz NOT NULL,
    last_tick timestamptz,
    last_job uuid,
    good_until timestamptz NOT NULL
);
