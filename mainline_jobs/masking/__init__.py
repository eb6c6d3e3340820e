"""Keeping a job's secrets out of whatever is shown, logged or traced of it."""

from mainline_jobs.masking.mask import Mask, NoMask, subject_ids

__all__ = ["Mask", "NoMask", "subject_ids"]
