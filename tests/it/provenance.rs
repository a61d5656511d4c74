//! Tests of what trainctl records about each attempt, and of frozen code.
