-- Every distinct rate limit that a live worker declares. A claim obeys all of a kind's rows at once, so
-- two deploys that disagree never start more together than either allows.
CREATE TABLE dramatiq.rate_rule (
    kind text,
    per_tenant boolean,
    count integer,
    period interval,
    PRIMARY KEY (kind, per_tenant, count, period)
);

ALTER TABLE dramatiq.declared_queue ADD tenant_limit integer, ADD fair boolean;
ALTER TABLE dramatiq.route ADD tenant_rate_count integer, ADD tenant_rate_period interval;
