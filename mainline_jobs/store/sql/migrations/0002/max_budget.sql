-- The most that an override can give a group which cannot add threads, as under the `dramatiq` command.
ALTER TABLE dramatiq.worker ADD max_budget integer;
