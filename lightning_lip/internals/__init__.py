"""Every use of another library's private names, one file for each. `tests/test_internals.py` pins them."""
