-- Whose data these rows hold, so that erasing a tenant finds them.
ALTER TABLE dramatiq.event ADD tenant text COLLATE "C";
-- Set when the child's row is removed, and only if its caller has another tenant or none.
ALTER TABLE dramatiq.called ADD tenant text COLLATE "C";

-- Jobs that were erased before they were done, so that a job that is later sent `after` one of them is cancelled. Like
-- was_done, it has only digests of ids, and nothing that identifies the tenant.
CREATE TABLE dramatiq.erased_undone (
    id_prefix text COLLATE "C" NOT NULL,
    marks bytea NOT NULL,
    removed_at timestamptz NOT NULL DEFAULT now()
);
ALTER TABLE dramatiq.erased_undone REPLICA IDENTITY FULL;
CREATE INDEX erased_undone_prefix ON dramatiq.erased_undone (id_prefix);
CREATE INDEX erased_undone_removed ON dramatiq.erased_undone (removed_at);
