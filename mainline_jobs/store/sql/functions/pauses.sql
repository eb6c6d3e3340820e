-- Pauses. Every claim reads a pause's end, so it is over at that moment even if no worker has removed its row.

-- The pauses that are in force.
CREATE VIEW dramatiq.pause AS
SELECT scope, name, since, until FROM dramatiq.paused WHERE coalesce(until > statement_timestamp(), true);

-- Returns a row if this is paused. `wait` is the seconds left if that is under two, and otherwise -1 for unknown.
-- Behind a pooler, a worker that was told of a long wait would not notice an early resume.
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
    -- Delete a pause that has ended instead of extending it, so that the history shows the gap between the two.
    DELETE FROM dramatiq.paused WHERE scope = its_scope AND name = its_name AND coalesce(until <= clock_timestamp(), false);
    INSERT INTO dramatiq.paused AS old (scope, name, until)
    SELECT its_scope, its_name, its_end WHERE coalesce(its_end > clock_timestamp(), true)
    ON CONFLICT (scope, name) DO UPDATE SET until = its_end WHERE old.until < coalesce(its_end, 'infinity');
END
$$;

-- Version 2 pauses with INSERT ... ON CONFLICT DO NOTHING, meaning until a resume. This removes the end of any existing
-- pause, which would otherwise cut that one short.
CREATE FUNCTION dramatiq.remove_pause_end() RETURNS trigger
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    UPDATE dramatiq.paused SET until = NULL WHERE scope = NEW.scope AND name = NEW.name AND coalesce(until > '-infinity', false);
    RETURN CASE WHEN NOT FOUND THEN NEW END;
END
$$;

CREATE TRIGGER pause_without_end BEFORE INSERT ON dramatiq.paused
FOR EACH ROW WHEN (NEW.until IS NULL) EXECUTE FUNCTION dramatiq.remove_pause_end();

-- Remove a batch of pauses that have ended. The notification makes workers scan everything, as after a resume.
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
