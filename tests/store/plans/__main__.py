"""Take away each of the planner's aids in turn, and show the test that then fails.

    python -m tests.store.plans [PATTERN]

It fails if there is an aid that no test needs. PATTERN picks those whose line it matches.
"""

import logging
import re
import sys
from contextlib import closing

from mainline_jobs.errors import DatabaseUnavailable
from mainline_jobs.store import Database, migrate
from mainline_jobs.store.databases import scratch_database_on
from tests.store.plans.aids import aids
from tests.store.plans.churn import churn
from tests.store.plans.meter import metered_server
from tests.store.plans.survey import survey


def first_complaint(meter, checks, removal="SELECT"):
    for check in checks:
        with scratch_database_on(meter.url) as url:
            with Database(url) as database:
                migrate(database)
                database.query(removal)
            with closing(check(meter, url)) as complaints:
                try:
                    if complaint := next(complaints, None):
                        return complaint
                except DatabaseUnavailable as error:  # A plan may be so bad that its call times out.
                    return str(error)
    return None


def main(pattern=""):
    logging.disable()
    with metered_server() as meter:
        if complaint := first_complaint(meter, (survey, churn)):
            sys.exit(f"The tests fail with every aid in place: {complaint}")
        with scratch_database_on(meter.url) as url, Database(url) as database:
            migrate(database)
            chosen = [aid for aid in aids(database) if re.search(pattern, str(aid))]
        needless = 0
        for aid in chosen:
            checks = (
                (churn, survey) if re.search("since|head|cancelled|COLLATE", aid.text) else (survey, churn)
            )  # The likelier to fail first.
            complaint = first_complaint(meter, checks, aid.removal)
            needless += complaint is None
            print(f"{aid}\n    {complaint or 'NO TEST NEEDS IT':.200}", flush=True)
    settings = sum(aid.is_setting for aid in chosen)
    print(f"{settings} settings, and {len(chosen) - settings} hints and bounds. No test needs {needless}.")
    sys.exit(bool(needless))


main(*sys.argv[1:])
