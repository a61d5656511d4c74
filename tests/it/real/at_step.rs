//! Tests of `data at-step` against the batches that real jobs trained on.
