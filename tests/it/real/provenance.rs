//! Tests of frozen code, provenance and the checks before a restart, on real Megatron.
