-- Under a publication FOR ALL TABLES, PostgreSQL refuses to delete from a table with no replica identity.
-- This is the only table with no primary key to serve as one.
ALTER TABLE dramatiq.changed_key REPLICA IDENTITY FULL;
