"""Attaching to a model, following its optimizers, and enforcing. Neither this nor any layer below knows a trainer."""
