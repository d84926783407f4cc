"""A classifier whose answers are proven to hold within a radius."""
