-- Every name of each kind that has been renamed, including its present one. A row outlasts the `formerly` that made
-- it, for the sake of old senders, old callbacks and a rollback.
CREATE TABLE dramatiq.kind_name (
    name text COLLATE "C" PRIMARY KEY,
    -- The stored name: the one under which the kind's jobs are stored.
    kind text COLLATE "C" NOT NULL,
    -- Lower for an older name.
    number bigint NOT NULL,
    -- False for every name but the stored one, and for that one too until its keys and starts have been renamed.
    may_start boolean NOT NULL,
    -- The next page of `queue` to search for jobs with this name. NULL once the search is over.
    next_page bigint,
    -- Whether `formerly` joined names that were routed as kinds of their own. A rollback may route them so again.
    merged boolean NOT NULL DEFAULT false
);
CREATE INDEX kind_name_kind ON dramatiq.kind_name (kind, number);
