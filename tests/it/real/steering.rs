//! Tests of saves on request, the learning rate and skipped steps, on real Megatron.
