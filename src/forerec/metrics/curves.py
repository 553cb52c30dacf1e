"""The curves that metrics offer to a report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Curve:
    """A line that is judged against the diagonal."""

    title: str
    x_label: str
    y_label: str
    name: str
    diagonal: str  # What the diagonal stands for.
    points: list[tuple[float, float]]
    dots: bool = True
