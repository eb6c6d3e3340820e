"""How a group gets its jobs. Read "How the next job is chosen" in docs/internals.md, and then planner.py.

A group gets jobs in round trips, or trips, each of which stores outcomes and claims new jobs. The worker
decides whose turn it is, and the database carries that out. A claim in SQL alone would have to walk past
every kind and tenant that is paused, is at a limit or has had its share.

- A lane is one tenant's ready jobs of one kind and priority. The index `queue_lane` keeps them together.
- A lane's head is the time at which its first job came due. A claim reads the lane from there.
- A look is the part of a trip that finds lanes.
- A job is on hold while it waits for a time, a concurrency key or its parents.
- `ahead`, in a request, is the number of jobs to prefetch.
"""
