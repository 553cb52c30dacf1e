"""Work done ahead of the user's loop: stages, schedules, one executor, and lanes."""

from forerec.pipeline.prefetcher import prefetch
from forerec.pipeline.schedule import Schedule, Stage

__all__ = ["Schedule", "Stage", "prefetch"]
