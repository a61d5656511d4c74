//! Tests that `restart` and `start` do not change or risk a run without saying so.
