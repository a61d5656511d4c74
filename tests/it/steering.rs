//! Tests of changes to a live job: saves on request, the learning rate and skipped steps.
