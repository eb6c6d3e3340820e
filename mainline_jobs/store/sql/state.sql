-- What `migrate` has done, in one row. The schema's version is here and not in dramatiq.migration, because a release
-- refuses to start once that table holds a version above its own. So that table has the oldest version still served.
CREATE TABLE dramatiq.schema_state (
    version integer PRIMARY KEY,
    -- A digest of each statement from sql/migrations that has been run, after version 1.
    applied text[] NOT NULL,
    -- A digest of each definition from sql/functions, by sort and name. Anything else in the schema is the
    -- user's own, and is never dropped.
    definitions jsonb NOT NULL
);
GRANT SELECT ON dramatiq.schema_state TO PUBLIC;

-- What version 1 installed, since it kept no record. With no digests, all of it is replaced.
INSERT INTO dramatiq.schema_state
SELECT 1, '{}', jsonb_object_agg('routine:' || name, ''::text) || '{
    "type:lane": "", "type:outcome": "", "view:job": "", "view:history": "",
    "trigger:note_changed_key": "", "trigger:adopt": ""
}' FROM unnest(ARRAY[
    'adopt', 'adopted', 'beat', 'cancel', 'depth', 'discard', 'enter', 'exchange', 'finish',
    'forget_finished', 'hold_for', 'move', 'note_changed_key', 'pick', 'prune', 'rate_room', 'rate_use',
    'recheck_children', 'release', 'release_children', 'release_due', 'release_keys', 'remove', 'rescue',
    'retry', 'route_strays', 'send', 'send_one', 'send_plain', 'send_without_waiting', 'sessions_of',
    'settle', 'settle_all', 'take_back', 'tick', 'tidy', 'wake'
]) AS name;
