"""The model's runs again, with a worker's turn at the summaries after every move."""

from tests.lifecycle.seeds import play
from tests.lifecycle.site import Site
from tests.lifecycle.world import World

# The triggers see every attempt as it is stored, whatever removes it afterwards.
WITNESS = """
    CREATE TABLE public.seen (ending text);
    CREATE FUNCTION public.see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO public.seen VALUES (TG_ARGV[0]);
        RETURN NULL;
    END $$;
    CREATE TRIGGER see AFTER INSERT ON dramatiq.attempt FOR EACH ROW EXECUTE FUNCTION public.see('other');
    CREATE TRIGGER see AFTER UPDATE ON dramatiq.queue FOR EACH ROW
    WHEN (NEW.state = 'done' AND OLD.state <> 'done') EXECUTE FUNCTION public.see('done')
"""
SEEN = """
    WITH gone AS (DELETE FROM public.seen RETURNING ending)
    SELECT count(*), count(*) FILTER (WHERE ending = 'done') FROM gone
"""
COUNTED = """
    SELECT dramatiq.summarise_until(date_trunc('second', now()) + interval '1 min');
    SELECT coalesce(sum(ended), 0), coalesce(sum(done), 0) FROM dramatiq.summary WHERE width = 1800
"""


def test_the_summaries_count_every_attempt_once_whatever_happens_to_its_job(empty_url, monkeypatch):
    review, empty = World.review, Site.empty
    counted, seen = [], []

    def review_and_summarise(world, *arguments, **keywords):
        review(world, *arguments, **keywords)
        # The model can hold a trip open for longer than the summaries stay behind.
        if not world.records.contended:
            world.site.own.query("SELECT dramatiq.summarise()")

    def count_and_empty(site):
        counted.extend(site.own.query(COUNTED))
        seen.extend(site.own.query(SEEN))
        empty(site)

    monkeypatch.setattr(World, "review", review_and_summarise)
    monkeypatch.setattr(Site, "empty", count_and_empty)
    with Site(empty_url) as site:
        site.own.query(WITNESS)
        for seed in range(3):
            play(site, seed)
    assert sum(attempts for attempts, _ in seen) > 0
    assert counted == seen
