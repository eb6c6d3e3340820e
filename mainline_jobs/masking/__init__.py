"""Keeping a job's secrets out of whatever is shown, logged or traced of it.

Pages and commands mask as they read, so `--reveal` works, and so does a `secret=` that is added later.
A worker masks what it logs and traces. It masks what it stores only when the app's encoder would keep
a reader from finding the secrets. `mask.py` decides what is secret, and `finder.py` finds it in a text.
"""

from mainline_jobs.masking.mask import Mask, NoMask, subject_ids

__all__ = ["Mask", "NoMask", "subject_ids"]
