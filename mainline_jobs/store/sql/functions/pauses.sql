-- Pauses. One with an end is over at that moment for every worker, whenever its row is removed.

-- The pauses that are in force.
CREATE VIEW dramatiq.pause AS
SELECT scope, name, since, until FROM dramatiq.paused WHERE coalesce(until > statement_timestamp(), true);

-- A row if this is paused, with the seconds that are left once the next poll might come too late, and until then -1.
-- A worker that was told of a long wait would not notice an early resume behind a pooler.
--
-- OFFSET makes it one look-up by both columns for each name: a plan that was made while nothing was paused would
-- otherwise read every pause of the scope.
CREATE FUNCTION dramatiq.pause_of(its_scope text, its_name text) RETURNS TABLE (wait float8)
LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN until < statement_timestamp() + interval '2 s' THEN date_part('epoch', until - statement_timestamp()) ELSE -1
    END
    FROM dramatiq.pause WHERE scope = its_scope COLLATE "default" AND name = its_name COLLATE "default" OFFSET 0
$$;

-- Pause until `its_end`, or until a resume if that is NULL. Of two pauses the later end counts, so that a job which
-- asks for a few seconds does not undo an operator's pause.
CREATE FUNCTION dramatiq.set_pause(its_scope text, its_name text, its_end timestamptz) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    -- So that the record of waits shows the time between the two.
    DELETE FROM dramatiq.paused WHERE scope = its_scope AND name = its_name AND coalesce(until <= clock_timestamp(), false);
    INSERT INTO dramatiq.paused AS old (scope, name, until)
    SELECT its_scope, its_name, its_end WHERE coalesce(its_end > clock_timestamp(), true)
    ON CONFLICT (scope, name) DO UPDATE SET until = its_end WHERE old.until < coalesce(its_end, 'infinity');
END
$$;

-- A plain insert that gives way to any row, as version 2's does, pauses until a resume. It must not leave an end in place.
CREATE FUNCTION dramatiq.remove_pause_end() RETURNS trigger
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    UPDATE dramatiq.paused SET until = NULL WHERE scope = NEW.scope AND name = NEW.name AND coalesce(until > '-infinity', false);
    RETURN CASE WHEN NOT FOUND THEN NEW END;
END
$$;

CREATE TRIGGER pause_without_end BEFORE INSERT ON dramatiq.paused
FOR EACH ROW WHEN (NEW.until IS NULL) EXECUTE FUNCTION dramatiq.remove_pause_end();

-- Remove a batch of those that are over. Workers then look at everything, as they do after a resume.
CREATE FUNCTION dramatiq.forget_ended_pauses() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM dramatiq.paused WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dramatiq.paused WHERE until <= now() ORDER BY until LIMIT 1000 FOR UPDATE SKIP LOCKED
    ));
    IF FOUND THEN
        PERFORM pg_notify('dramatiq.control', '');
    END IF;
END
$$;
