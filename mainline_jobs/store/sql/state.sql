-- What `migrate` has done, in one row. Version 1's code refuses to start if dramatiq.migration holds any
-- later version, so that table stays at 1.
CREATE TABLE dramatiq.schema_state (
    version integer PRIMARY KEY,
    -- The oldest version whose code still works on this schema.
    serves_from integer NOT NULL,
    -- A digest of each statement from sql/migrations that has been run, after version 1.
    applied text[] NOT NULL,
    -- A digest of each definition from sql/functions, by sort and name. Anything else in the schema is the
    -- user's own, and is never dropped.
    definitions jsonb NOT NULL
);
GRANT SELECT ON dramatiq.schema_state TO PUBLIC;

INSERT INTO dramatiq.schema_state
SELECT 1, 1, '{}', jsonb_object_agg(name, ''::text) FROM unnest(ARRAY[
    'routine:adopt', 'routine:adopted', 'routine:beat', 'routine:cancel', 'routine:depth',
    'routine:discard', 'routine:enter', 'routine:exchange', 'routine:finish', 'routine:forget_finished',
    'routine:hold_for', 'routine:move', 'routine:note_changed_key', 'routine:pick', 'routine:prune',
    'routine:rate_room', 'routine:rate_use', 'routine:recheck_children', 'routine:release',
    'routine:release_children', 'routine:release_due', 'routine:release_keys', 'routine:remove',
    'routine:rescue', 'routine:retry', 'routine:route_strays', 'routine:send', 'routine:send_one',
    'routine:send_plain', 'routine:send_without_waiting', 'routine:sessions_of', 'routine:settle',
    'routine:settle_all', 'routine:take_back', 'routine:tick', 'routine:tidy', 'routine:wake',
    'trigger:adopt', 'trigger:note_changed_key', 'type:lane', 'type:outcome', 'view:history', 'view:job'
]) AS name;
