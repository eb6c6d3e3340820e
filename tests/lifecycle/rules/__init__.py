"""The promises that the simulation checks. Any breach raises `Violation`.

- Every change to a job has a cause, and its attempts and crashes are counted exactly. Only pruning, `discard`
  and `erase` remove a job that was sent or has started.
- An outcome and its followers count only from the claim that owns the job. A worker that is in touch keeps
  its jobs.
- A job starts only after its time, its parents and every send that it stands for, and within its pauses, keys
  and limits. A worker that has looked at every lane takes the most urgent first.
- No job that may start is left beside a free thread for 4.5 s, and no schedule stops ticking.
- No statement waits for a sender's transaction.
- A replay sees the values that the first run saw. Each signal is taken once and in turn, and a step's writes
  commit once.
- `doctor` finds no stuck job.
"""
