-- Version 1's workers and commands refuse to start from here on. It comes first, since they cannot work with
-- what follows.
INSERT INTO dramatiq.migration (version) VALUES (2);
