-- Drop the routines and types that replace.sql retired.
DO $$
DECLARE
    routines text;
    types text;
BEGIN
    SELECT string_agg(objoid::regprocedure::text, ', ') FILTER (WHERE classoid = 'pg_proc'::regclass),
        string_agg(objoid::regtype::text, ', ') FILTER (WHERE classoid = 'pg_type'::regclass)
    INTO routines, types FROM pg_description WHERE description = 'Retired by mainline-jobs migrate';
    EXECUTE coalesce('DROP ROUTINE ' || routines || ';', '') || coalesce('DROP TYPE ' || types, '');
END
$$;
