//! The operations on a run: start, stop, restart, rollback, drill and attach.
