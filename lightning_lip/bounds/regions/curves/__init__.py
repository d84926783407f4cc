"""Functions of one number that are written from elementwise pieces, and a proof of the range of their slope."""
