"""The ways of doing what normalization does at each step. All keep the same state, in the tracker."""
