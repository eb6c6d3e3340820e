-- A paused schedule also has a `held_until` of infinity, so that no search for due ticks reads it. `ran_tick` and
-- `ran_job` record the latest tick whose job had started when the schedule last ticked.
ALTER TABLE dramatiq.stored_schedule ADD paused_at timestamptz, ADD ran_tick timestamptz, ADD ran_job uuid;
ALTER TABLE dramatiq.schedule ADD ran_tick timestamptz, ADD ran_job uuid;

-- A signal that an operator sends to one particular wait has that step's `started_at` here, and no other wait takes it.
ALTER TABLE dramatiq.signal ADD for_wait timestamptz;
