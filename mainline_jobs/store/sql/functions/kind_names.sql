-- A renamed kind has several names, and the database goes by one of them at a time. This stored name is the newest that
-- all live workers know. Sends are stored under it, and jobs start under no other, so keys, limits, pauses and
-- schedules need to know nothing of renames. This file chooses the stored name, and renaming.sql renames the rows that
-- have another.
--
-- A rollback is a rename in the other direction: once a worker that knows only the old name is live, that becomes the
-- stored name again.

-- Return a kind's stored name, given any of its names.
CREATE FUNCTION dramatiq.stored_kind(given text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT kind FROM dramatiq.kind_name WHERE name = given COLLATE "C"), given);
END
$$;

-- Return all of a kind's names, oldest first, given any of them. Filters need this, because done jobs are not renamed.
CREATE FUNCTION dramatiq.names_of(given text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stored text COLLATE "C" := (SELECT kind FROM dramatiq.kind_name WHERE name = given COLLATE "C");
BEGIN
    IF stored IS NULL THEN
        RETURN ARRAY[given];
    END IF;
    RETURN ARRAY(SELECT name FROM dramatiq.kind_name WHERE kind = stored ORDER BY number);
END
$$;

-- Return the jobs with each kind replaced by its stored name.
CREATE FUNCTION dramatiq.under_stored_kinds(jobs dramatiq.new_job[]) RETURNS dramatiq.new_job[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    given text;
    stored text;
BEGIN
    FOR n IN 1..cardinality(jobs) LOOP
        IF jobs[n].kind IS DISTINCT FROM given THEN
            given := jobs[n].kind;
            stored := dramatiq.stored_kind(given);
        END IF;
        IF stored <> given THEN
            jobs[n].kind := stored;
        END IF;
    END LOOP;
    RETURN jobs;
END
$$;

CREATE FUNCTION dramatiq.store_under_kind() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    NEW.kind := dramatiq.stored_kind(NEW.kind);
    RETURN NEW;
END
$$;

-- This is a trigger because the last release's senders insert into the table directly.
CREATE TRIGGER store_under_kind BEFORE INSERT ON dramatiq.stored_schedule
FOR EACH ROW EXECUTE FUNCTION dramatiq.store_under_kind();

-- Work out the rows that `kind_name` should have, from its present rows and the deploys' `formerly`. `is_new` means
-- that jobs have not been starting under the chosen stored name.
--
-- A `family` is all the names that renames connect. Its stored name is the one that the most live deploys know. A tie
-- goes to the name that the newest live deploy gives its actor, and then to the present stored name.
CREATE FUNCTION dramatiq.wanted_names(deploys dramatiq.deploy[])
RETURNS TABLE (name text, kind text, number bigint, is_new boolean)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE former AS (
        SELECT deploy.ordinality AS deploy, key COLLATE "C" AS kind, name COLLATE "C", place
        FROM unnest(deploys) WITH ORDINALITY AS deploy, jsonb_each(body -> 'formerly'),
            jsonb_array_elements_text(value) WITH ORDINALITY AS listed (name, place)
    ), link AS (
        SELECT name, kind FROM former UNION SELECT name, kind FROM dramatiq.kind_name
    ), related (name, other) AS (
        SELECT name, name FROM link UNION SELECT kind, kind FROM link
        UNION
        SELECT related.name, CASE other WHEN link.name THEN link.kind ELSE link.name END
        FROM related JOIN link ON other IN (link.name, link.kind)
    ), named AS (
        SELECT name, family, coalesce(stored.kind = name, false) AS is_stored, row_number() OVER (
            PARTITION BY family ORDER BY stored.number, (SELECT max(place) FROM former WHERE former.name = one.name), name
        ) AS number
        FROM (SELECT name, min(other) AS family FROM related GROUP BY name) AS one
        LEFT JOIN dramatiq.kind_name AS stored USING (name)
    ), known AS (
        SELECT named.*, deploy.ordinality AS deploy, serves IS NOT NULL AS live, since, body -> 'routes' ? name AS own
        FROM named, unnest(deploys) WITH ORDINALITY AS deploy
        WHERE body -> 'routes' ? name OR (deploy.ordinality, name) IN (SELECT deploy, name FROM former)
    ), separate AS (
        -- If a deploy routes two of the names, it has an actor for each, as it does before two kinds are merged. Those
        -- names stay separate kinds.
        SELECT name FROM (
            SELECT name, row_number() OVER (PARTITION BY deploy, family ORDER BY is_stored DESC, number) AS rank
            FROM known WHERE own
        ) AS ranked
        WHERE rank > 1
    ), chosen AS (
        SELECT name, number, count(*) OVER whole AS names, first_value(name) OVER best AS kind,
            -- Until the database knows of a rename, senders use the oldest name.
            NOT CASE WHEN bool_or(is_stored) OVER whole THEN first_value(is_stored) OVER best
                ELSE first_value(number) OVER best = 1 END AS is_new
        FROM named, LATERAL (
            SELECT count(*) FILTER (WHERE live), max(since) FILTER (WHERE live AND own), max(since) FILTER (WHERE own)
            FROM known WHERE known.name = named.name
        ) AS votes (live_deploys, live_since, announced_since)
        WHERE name NOT IN (TABLE separate)
        WINDOW whole AS (PARTITION BY family), best AS (
            whole ORDER BY live_deploys DESC, live_since DESC NULLS LAST, is_stored DESC, announced_since DESC NULLS LAST,
                number
        )
    )
    SELECT name, kind, number, is_new FROM chosen WHERE names > 1
$$;

-- Choose each renamed kind's stored name. Returns the deploys with their routes under those names.
CREATE FUNCTION dramatiq.choose_names(deploys dramatiq.deploy[]) RETURNS dramatiq.deploy[]
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT (dramatiq.has_renames() OR EXISTS (SELECT FROM unnest(deploys) WHERE body ? 'formerly')) THEN
        RETURN deploys;
    END IF;
    IF EXISTS (
        SELECT FROM dramatiq.wanted_names(deploys) AS wanted FULL JOIN dramatiq.kind_name AS stored USING (name)
        WHERE wanted.kind IS DISTINCT FROM stored.kind
    ) THEN
        PERFORM pg_advisory_xact_lock(hashtext('dramatiq.rename'), 0);
        WITH wanted AS (SELECT * FROM dramatiq.wanted_names(deploys)),
            dropped AS (DELETE FROM dramatiq.kind_name WHERE name NOT IN (SELECT name FROM wanted))
        INSERT INTO dramatiq.kind_name AS old (name, kind, number, may_start, next_page, merged)
        SELECT name, kind, number, name = kind AND NOT is_new, CASE WHEN name <> kind THEN 0 END,
            count((SELECT true FROM dramatiq.route WHERE route.kind = wanted.name)) OVER (PARTITION BY kind) > 1
        FROM wanted
        ON CONFLICT (name) DO UPDATE
        SET kind = excluded.kind, number = excluded.number, merged = old.merged OR excluded.merged,
            may_start = CASE old.kind WHEN excluded.kind THEN old.may_start ELSE excluded.may_start END,
            next_page = CASE old.kind WHEN excluded.kind THEN old.next_page ELSE excluded.next_page END;
        PERFORM dramatiq.rename_settings(), pg_notify('dramatiq.control', '');
    END IF;
    FOR n IN 1..cardinality(deploys) LOOP
        deploys[n].body := deploys[n].body || (
            SELECT jsonb_build_object('routes', coalesce(jsonb_object_agg(kind, value || jsonb_build_object('kind', kind)), '{}'))
            FROM jsonb_each(deploys[n].body -> 'routes'), dramatiq.stored_kind(key) AS kind
        );
    END LOOP;
    RETURN deploys;
END
$$;

CREATE FUNCTION dramatiq.has_renames() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT name FROM dramatiq.kind_name ORDER BY name LIMIT 1) IS NOT NULL;
END
$$;
