"""Training for any allocation with any family: steps, moves, schedules and ``NaturalELBO``."""

from torchbnp.inference.natural_elbo import NaturalELBO

__all__ = ["NaturalELBO"]
