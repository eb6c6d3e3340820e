-- Jobs from several senders, who share a round trip and a commit. None may keep the others waiting, so
-- if a job meets another transaction's lock, nothing is stored, and the answer has a row with no id.
-- Otherwise it has the waiting job's message for each job that matched a unique key.
CREATE FUNCTION dramatiq.send_shared(jobs json, doubt float8) RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
BEGIN
    RETURN QUERY SELECT * FROM dramatiq.send_jobs(jobs, doubt, true);
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    RETURN NEXT;
END
$$;

-- The same for jobs with no terms, which it takes as send_plain does.
CREATE FUNCTION dramatiq.send_plain_shared(
    ids uuid[], queues text, kinds text, priorities integer[], messages text, doubt float8
) RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
BEGIN
    PERFORM dramatiq.send_plain(ids, queues, kinds, priorities, messages, doubt, true);
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    RETURN NEXT;
END
$$;
