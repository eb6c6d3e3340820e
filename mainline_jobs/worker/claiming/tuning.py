"""The tuned numbers of the claim path. Times are in seconds.

They trade speed against delay and memory. None of them sets the order of jobs, which is in `fairness`.
"""

# PREFETCHING

# How much work is prefetched for each thread. A new job waits this long behind it, whatever its priority.
# docs/explanation/guarantees.md gives users this number and the next two.
PREFETCH_SECONDS = 0.012
# A prefetched job that has not started by then goes back to the queue. This must be well above
# PREFETCH_SECONDS, and below the 50 ms for which `count_running` in limits.sql takes a worker to be
# prefetching.
HAND_BACK_AFTER = 0.035
# A larger claim is no faster for each job, and the trip that carries it delays the outcomes.
MOST_PREFETCHED = 640
# A group prefetches at most the number of jobs that it has finished in this many seconds, or one thread's
# worth if that is more. This must be well below HAND_BACK_AFTER, so that those jobs start in time.
PACE_WINDOW = 0.02
# How long a group prefetches nothing after a hand-back, so that a mix of short and long jobs is not claimed
# and returned over and over. This must be well above HAND_BACK_AFTER.
PREFETCH_PAUSE = 0.5
# A batch of up to this many outcomes is never split, since they cost about as much as another trip would.
UNSPLIT_OUTCOMES = 24
# How long outcomes gather between trips while enough prefetched jobs still wait. The threads must not run out
# meanwhile, so this is under half of PREFETCH_SECONDS.
GATHER_SECONDS = 0.005
# A job's length is estimated from about this many jobs: by their average for shares, and by their median for
# prefetching.
AVERAGED_JOBS = 16

# FINDING LANES

# A survey reads this many lanes of each kind, and a kind with more is swept. Surveys are frequent, so this is
# small. docs/how-to/ordering.md gives users this number and the next.
SURVEY_LANES = 16
# One trip reads this many lanes of a sweep, and this many arrivals. That takes a few milliseconds.
PAGE = 256
# The most lanes that a request lists just in case, since the database checks each one. This must be above
# SURVEY_LANES, and no more than the 64 found lanes whose heads `trip` in claim.sql corrects.
SPARE_LANES = 32
# A group keeps this many open lanes of one kind, at a few hundred bytes each. Beyond that, it drops each lane
# that has had a turn, and a sweep finds it again later.
MOST_LANES = 16_384
# A lane that a rate limit stops for longer than this is forgotten, and a later look finds it again.
LONGEST_REST = 60.0
# A lane whose jobs another transaction has locked rests for the first of these, and then for twice as long
# each time, up to the second. The second must be below the poll.
LOCKED_REST = (0.002, 0.4)
# Threads are not shared out by a look or a count that is older than this.
STALE_AFTER = 0.1

# PACING SCANS

# How far a scan looks back for rows that committed late: those of a long transaction, and of an ordinary one.
# `count_running` in limits.sql allows the same 20 ms.
LATE_COMMITS = (2.0, 0.02)
# The share of a group's time that each way of looking for ready jobs may take. Sweeping and counting running
# jobs each get half as much. Looking for jobs on hold gets an eighth, since every trip does it and few of
# them commit late.
SCAN_SHARE = 0.02
# The share that a sweep may take while it is known to be missing some lanes.
URGENT_SWEEP_SHARE = 0.125
# About what a scan costs beyond the time that the database reports, and the least that it costs for each row.
SCAN_OVERHEAD, ROW_COST = 20e-6, 1e-6
