//! Which parallel layout fits and is fastest, from a model of the work and the hardware. Pure.

#[cfg(test)]
mod calibration;
mod hardware;
pub mod input;
mod layout;
mod memory;
mod model;
pub mod rows;
mod search;
mod time;

use serde::Serialize;

pub use hardware::{Error, Figures, Hardware};
pub use layout::{Layout, Recompute, Rule, Sharding};
pub use memory::{GIB, Memory};
pub use model::Model;
pub use time::Time;

/// All that is given before a layout is chosen.
#[derive(Clone, Debug)]
pub struct Workload {
    pub model: Model,
    pub hardware: Hardware,
    pub devices: u64,
    pub global_batch: u64,
    pub sequence_length: u64,
    pub fp8: bool,
    pub stack: Stack,
}

/// What the training software does. The default is Megatron-Bridge with Transformer Engine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stack {
    pub kernels: Kernels,
    /// It hides communication behind computation.
    pub overlaps: bool,
    /// That of tensor parallelism too.
    pub overlaps_tp: bool,
    /// For context parallelism, instead of a ring.
    pub all_to_all: bool,
    /// Of the loss, at its peak.
    pub bytes_per_logit: f64,
    /// That saves the fp32 copies of the logits. The time that it saves is not counted.
    pub compiles_the_loss: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernels {
    TransformerEngine,
    /// Megatron before flash attention: the scores are kept, and dropout is on.
    Classic,
    Compiled,
    Eager,
}

#[derive(Clone, Debug, Serialize)]
pub struct Estimate {
    pub layout: Layout,
    pub data_parallel: u64,
    pub fits: bool,
    pub memory_bytes: Memory,
    pub step_seconds: Time,
    pub tokens_per_second: f64,
}

impl Default for Stack {
    fn default() -> Self {
        // The logits, their copy in fp32, and their gradient.
        Self {
            kernels: Kernels::TransformerEngine,
            overlaps: true,
            overlaps_tp: true,
            all_to_all: false,
            bytes_per_logit: 8.0,
            compiles_the_loss: false,
        }
    }
}

impl Workload {
    pub fn check(&self) -> Result<(), String> {
        self.model.check()?;
        within("devices", self.devices, 1 << 20)?;
        within("global_batch", self.global_batch, 1 << 24)?;
        within("sequence_length", self.sequence_length, 1 << 26)?;
        match self.fp8 && !self.hardware.has_fp8 {
            true => Err(format!("{} has no FP8; leave out fp8", self.hardware.name)),
            false => Ok(()),
        }
    }

    pub fn estimate(&self, layout: &Layout) -> Estimate {
        let (memory_bytes, step_seconds) = (Memory::of(self, layout), Time::of(self, layout));
        Estimate {
            layout: *layout,
            data_parallel: self.data_parallel(layout),
            fits: memory_bytes.total <= self.hardware.memory_gib * GIB,
            tokens_per_second: self.tokens_per_step() / step_seconds.total,
            memory_bytes,
            step_seconds,
        }
    }

    pub fn tokens_per_step(&self) -> f64 {
        self.global_batch as f64 * self.sequence_length as f64
    }

    /// The weights in bf16, and in fp32 with Adam's two moments.
    pub fn checkpoint_bytes(&self) -> f64 {
        14.0 * self.model.parameters()
    }

    fn data_parallel(&self, layout: &Layout) -> u64 {
        (self.devices / layout.tp / layout.pp / layout.cp).max(1)
    }

    fn micro_batches(&self, layout: &Layout) -> u64 {
        (self.global_batch / self.data_parallel(layout) / layout.micro_batch).max(1)
    }

    /// Of one micro-batch, on one rank of a context-parallel group.
    fn tokens(&self, layout: &Layout) -> f64 {
        layout.micro_batch as f64 * self.sequence_length as f64 / layout.cp as f64
    }
}

pub fn within(field: &str, value: u64, most: u64) -> Result<u64, String> {
    (1..=most)
        .contains(&value)
        .then_some(value)
        .ok_or_else(|| format!("{field} is {value}; it must be from 1 to {most}"))
}
