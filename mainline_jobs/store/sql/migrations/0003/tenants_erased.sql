-- Whose data these rows hold, so that erasing a tenant finds them.
ALTER TABLE dramatiq.event ADD tenant text COLLATE "C";
-- Set when the child's row is removed, and only if its caller has another tenant or none.
ALTER TABLE dramatiq.called ADD tenant text COLLATE "C";
