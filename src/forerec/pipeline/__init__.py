"""Work done ahead of the user's loop: stages, schedules, one executor, and lanes."""

from forerec.pipeline.prefetcher import Prefetcher, prefetch
from forerec.pipeline.schedule import Schedule, Stage
from forerec.pipeline.timeline import PipelineStats

__all__ = ["PipelineStats", "Prefetcher", "Schedule", "Stage", "prefetch"]
