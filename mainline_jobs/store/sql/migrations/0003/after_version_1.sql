-- version_1.sql has emptied this table, and version 2's routines were the last to use it.
DROP TABLE dramatiq.barrier;
