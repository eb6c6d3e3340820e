-- Version 1's workers and commands refuse to start from here on. It comes after version_1.sql, which may stop
-- the upgrade and ask for them to finish a group.
INSERT INTO dramatiq.migration (version) VALUES (2);
