//! Predicts which parallel layouts of a training job fit in memory, and how fast each one is. It does no I/O.
//!
//! The way from a model's shape to a ranked list of layouts has five steps:
//!
//! 1. [`input`] parses a model's file into a [`Model`], from which `model` counts parameters and FLOPs.
//! 2. The caller combines the model with [`Hardware`], a device count and a batch size into a [`Workload`].
//! 3. `search` lists every [`Layout`] that passes Megatron's divisibility `rules`.
//! 4. `memory` and `time` make an [`Estimate`] for each layout. `search` drops the layouts that do not fit, and sorts
//!    the rest by step time.
//! 5. `overrides` turns a layout into Megatron-Bridge's command-line overrides.
//!
//! The memory model only counts tensors. The time model also uses seven efficiency constants for each GPU generation,
//! which the tests in `calibration` fit to the [`published_runs`].
//!
//! `tp`, `pp`, `vpp`, `cp`, `ep` and `dp` are the tensor, pipeline, virtual pipeline, context, expert and data parallel
//! sizes. In the formulas, a value takes 2 bytes in bf16 and 4 bytes in fp32.

#[cfg(test)]
mod calibration;
mod hardware;
pub mod input;
mod layout;
mod memory;
mod model;
mod overrides;
pub mod published_runs;
mod rules;
mod search;
mod time;

use serde::Serialize;

pub use hardware::{Hardware, HardwareSpec, MeanError};
pub use layout::{Layout, Recompute, Sharding};
pub use memory::{GIB, Memory};
pub use model::Model;
pub use rules::RuleKind;
pub use time::StepTime;

/// A training job before its layout is chosen: the model, the devices and the batch.
#[derive(Clone, Debug)]
pub struct Workload {
    pub model: Model,
    pub hardware: Hardware,
    /// The number of devices in all nodes together.
    pub devices: u64,
    /// The number of sequences in one step.
    pub global_batch: u64,
    pub sequence_length: u64,
    /// The layers' matrix products run in FP8.
    pub fp8: bool,
    pub stack: SoftwareStack,
}

/// The behavior of the training software. The default describes Megatron-Bridge with Transformer Engine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SoftwareStack {
    pub kernels: Kernels,
    /// Data-parallel and pipeline communication overlaps with computation.
    pub overlaps_communication: bool,
    /// Tensor-parallel communication overlaps with computation.
    pub overlaps_tp: bool,
    /// Context parallelism uses all-to-all exchanges instead of a ring.
    pub cp_all_to_all: bool,
    /// The memory that computing the loss takes at its peak, for each logit.
    pub bytes_per_logit: f64,
    /// The loss is compiled, which avoids the fp32 copies of the logits. The time that this saves is not counted.
    pub compiles_loss: bool,
}

/// The kernels that the training software runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernels {
    TransformerEngine,
    /// Megatron before flash attention, which stores the attention scores and uses dropout.
    Classic,
    /// PyTorch with `torch.compile`.
    Compiled,
    /// PyTorch without `torch.compile`.
    Eager,
}

/// The predicted memory and speed of one layout.
#[derive(Clone, Debug, Serialize)]
pub struct Estimate {
    pub layout: Layout,
    pub data_parallel: u64,
    /// The peak memory is within what one device has.
    pub fits: bool,
    pub memory_bytes: Memory,
    pub step_seconds: StepTime,
    /// The throughput of all devices together.
    pub tokens_per_second: f64,
}

impl Default for SoftwareStack {
    fn default() -> Self {
        Self {
            kernels: Kernels::TransformerEngine,
            overlaps_communication: true,
            overlaps_tp: true,
            cp_all_to_all: false,
            // The logits, their copy in fp32, and their gradient.
            bytes_per_logit: 8.0,
            compiles_loss: false,
        }
    }
}

impl Workload {
    /// Checks that the model is consistent and every size is in range. The other methods rely on that.
    pub fn check(&self) -> Result<(), String> {
        self.model.check()?;
        check_range("devices", self.devices, 1 << 20)?;
        check_range("global_batch", self.global_batch, 1 << 24)?;
        check_range("sequence_length", self.sequence_length, 1 << 26)?;
        if self.fp8 && !self.hardware.has_fp8 {
            return Err(format!("{} has no FP8; leave out fp8", self.hardware.name));
        }
        Ok(())
    }

    /// Predicts the memory and step time of `layout`. It does not check that Megatron accepts the layout.
    pub fn estimate(&self, layout: &Layout) -> Estimate {
        let memory_bytes = Memory::of(self, layout);
        let step_seconds = StepTime::of(self, layout);
        Estimate {
            layout: *layout,
            data_parallel: self.data_parallel(layout),
            fits: memory_bytes.total <= self.hardware.memory_gib * GIB,
            tokens_per_second: self.tokens_per_step() / step_seconds.total,
            memory_bytes,
            step_seconds,
        }
    }

    fn tokens_per_step(&self) -> f64 {
        self.global_batch as f64 * self.sequence_length as f64
    }

    /// The size of a checkpoint. Each parameter is stored in bf16, in fp32, and as Adam's two fp32 moments.
    pub fn checkpoint_bytes(&self) -> f64 {
        14.0 * self.model.parameters()
    }

    fn data_parallel(&self, layout: &Layout) -> u64 {
        (self.devices / layout.tp / layout.pp / layout.cp).max(1)
    }

    /// The number of micro-batches that each data-parallel replica runs in one step.
    fn micro_batches(&self, layout: &Layout) -> u64 {
        (self.global_batch / self.data_parallel(layout) / layout.micro_batch).max(1)
    }

    /// The tokens of one micro-batch that one rank of a context-parallel group processes.
    fn tokens_per_rank(&self, layout: &Layout) -> f64 {
        layout.micro_batch as f64 * self.sequence_length as f64 / layout.cp as f64
    }
}

/// Returns `value` if it is from 1 to `max`, and otherwise an error that names `field`.
fn check_range(field: &str, value: u64, max: u64) -> Result<u64, String> {
    if (1..=max).contains(&value) { Ok(value) } else { Err(format!("{field} is {value}; it must be from 1 to {max}")) }
}
