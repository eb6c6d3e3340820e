"""The tuned numbers of the claim path. Times are in seconds."""

# How much work a group prefetches, and the length below which a job is short enough to be worth it. A new job
# waits this long behind the prefetched ones, whatever its priority. docs/guarantees.md gives users the
# figure.
PREFETCH_SECONDS = 0.012
# A prefetched job that has not started by then goes back to the queue. It must be well above
# PREFETCH_SECONDS, or jobs would go back in the ordinary course of things. docs/guarantees.md gives this
# figure too.
HAND_BACK_AFTER = 0.035
# How long a group prefetches nothing after that, so that a mix of short and long jobs is not claimed and
# handed back over and over. It must be well above HAND_BACK_AFTER.
PREFETCH_PAUSE = 0.5
# The most jobs that a group prefetches. One group finishes about 25,000 empty jobs a second however many
# threads it has, and these must all start well within HAND_BACK_AFTER.
MOST_PREFETCHED = 640
# A trip stores this many outcomes without splitting them, since they cost about as much as one more trip
# does.
UNSPLIT_OUTCOMES = 24
