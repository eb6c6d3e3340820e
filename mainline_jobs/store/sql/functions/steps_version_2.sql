-- Routines that only the workers of schema version 2 call. Those run beside this release's during a deploy.

CREATE FUNCTION dramatiq.refuse_step(its_name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'step % cannot be stored, so this transaction must not commit', quote_literal(its_name);
END
$$;

CREATE FUNCTION dramatiq.await_step(
    of_job uuid, by_claim bigint, its_sort text, its_name text, nth integer, seconds float8, until timestamptz,
    OUT ending text, OUT value text, OUT remaining float8
)
LANGUAGE sql AS $$
    SELECT ending, value, remaining FROM dramatiq.await_steps(of_job, by_claim, json_build_array(json_build_object(
        'sort', its_sort, 'name', its_name, 'occurrence', nth, 'seconds', seconds, 'until', until
    )), NULL)
$$;
