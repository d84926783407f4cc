"""One file for each constraint: what it does before a step, round the update, and to check a weight."""
