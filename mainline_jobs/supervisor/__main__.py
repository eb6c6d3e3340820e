"""The supervisor's own interpreter. It runs without `site`, so that no installed package starts in it."""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    from mainline_jobs.supervisor.launch import inherited_settings
    from mainline_jobs.supervisor.parent import Supervisor

    sys.exit(Supervisor(inherited_settings()).run())
