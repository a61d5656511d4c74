//! Predicts the peak memory of the fullest device by counting its tensors. Nothing here is fitted to measurements.

use serde::Serialize;

use super::model::{AttentionWidths, Matrix};
use super::{Kernels, Layout, Recompute, Sharding, Workload};

pub const GIB: f64 = (1_u64 << 30) as f64;
/// The memory that PyTorch's allocator reserves for each byte in use. This is the median of the 43 runs that the
/// SimuMax simulator published.
pub const RESERVED_PER_ALLOCATED: f64 = 1.04;
/// The bytes per logit of a fused loss, which holds only the logits and their gradient, both in bf16.
pub const FUSED_LOGIT_BYTES: f64 = 4.0;
/// The CUDA context and NCCL's buffers, which PyTorch does not count.
const DRIVER_BYTES: f64 = 3.0 * GIB;

/// The peak memory of one device, in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Memory {
    pub weights: f64,
    pub gradients: f64,
    pub optimizer: f64,
    /// What the forward pass stores for the backward pass.
    pub activations: f64,
    /// The logits and working buffers.
    pub temporary: f64,
    /// The allocator's unused reserve, and the driver's own memory.
    pub overhead: f64,
    pub total: f64,
}

/// One device's part of the first or the last pipeline stage.
pub(super) struct Stage {
    pub is_first: bool,
    pub layers: f64,
    /// All parameters except those of routed experts.
    pub dense_parameters: f64,
    pub expert_parameters: f64,
}

/// The number of devices that hold the same parameters.
pub(super) struct Replicas {
    pub dense: f64,
    pub experts: f64,
}

impl Stage {
    pub fn parameters(&self) -> f64 {
        self.dense_parameters + self.expert_parameters
    }
}

impl Workload {
    /// Returns the first and the last pipeline stage. The stages between them hold less and do less, give or take a
    /// layer, so they are not modeled. Without a pipeline, both describe the same single stage.
    pub(super) fn end_stages(&self, layout: &Layout) -> [Stage; 2] {
        let model = &self.model;
        let tp = layout.tp as f64;
        // Each end has either the embedding or the output layer. A single stage has both, unless they are tied.
        let vocab_matrices = if layout.pp == 1 && !model.tied_embeddings { 2.0 } else { 1.0 };
        let stage = |is_first, layers: u64| Stage {
            is_first,
            layers: layers as f64,
            dense_parameters: layers as f64 * model.layer_parameters(tp)
                + vocab_matrices * model.embedding_parameters() / tp,
            expert_parameters: layers as f64 * model.expert_parameters() / layout.ep as f64,
        };
        // If the loss counts as a layer, it displaces one from the last stage. The embedding does so from the first.
        let extra_layers = self.extra_layers(layout).unwrap_or(0);
        let layers = (model.layers + extra_layers).div_ceil(layout.pp);
        [stage(true, layers - u64::from(extra_layers == 2)), stage(false, layers - u64::from(extra_layers >= 1))]
    }

    pub(super) fn replicas(&self, layout: &Layout) -> Replicas {
        Replicas {
            dense: (self.data_parallel(layout) * layout.cp) as f64,
            experts: (self.devices / layout.pp / layout.ep).max(1) as f64,
        }
    }

    /// Counts the parameters of a stage that one device's optimizer updates.
    pub(super) fn updated_parameters(&self, layout: &Layout, stage: &Stage) -> f64 {
        if layout.sharding == Sharding::None {
            return stage.parameters();
        }
        let replicas = self.replicas(layout);
        stage.dense_parameters / replicas.dense + stage.expert_parameters / replicas.experts
    }

    /// Counts the bytes that one layer stores of one token for the backward pass.
    fn stored_bytes_per_token(&self, layout: &Layout, recompute: Recompute) -> f64 {
        let model = &self.model;
        let hidden = model.hidden as f64;
        let tp = layout.tp as f64;
        let split = layout.sequence_split();
        let AttentionWidths { queries, keys, values, output } = model.attention_widths();
        let is_classic = self.stack.kernels == Kernels::Classic;
        // The bytes of one value that is the input of a matrix product. Transformer Engine stores it as cast to FP8.
        let matrix_input = if self.fp8 && self.stack.kernels == Kernels::TransformerEngine { 1.0 } else { 2.0 };

        // The inputs of the two norms in bf16, their outputs, and with classic kernels two dropout masks.
        let dropout_masks = if is_classic { 2.0 } else { 0.0 };
        let norms = (4.0 + 2.0 * matrix_input + dropout_masks) * hidden / split;
        // The inputs and the output of attention, in bf16.
        let attention = 2.0 * (queries + keys + values + output) / tp;
        // Without flash attention, each score takes 5 bytes: the softmax, its dropout mask and the dropout's output.
        let scores = if is_classic { 5.0 * model.heads as f64 * self.sequence_length as f64 / tp } else { 0.0 };
        // The outputs of the up projections in bf16, the input of the down projection, and one copy of the token for
        // each expert that it is routed to.
        let width = model.active_width() / tp;
        let mlp = (2.0 * model.up_projections() + matrix_input) * width
            + model.experts_per_token() * matrix_input * hidden / split;
        match recompute {
            Recompute::None => norms + attention + scores + mlp,
            Recompute::Selective => norms + attention + mlp,
            Recompute::Mlp => norms + attention + scores,
            // Two tensors of the hidden size, attention's output, and the results of every second matrix product.
            Recompute::SelectiveOp => 4.0 * hidden / split + 2.0 * ((queries + values + output) / tp + width),
            // Only the layer's input.
            Recompute::Full => 2.0 * hidden / split,
        }
    }

    /// Counts the bytes that a stage stores for all the micro-batches whose backward pass has not run yet.
    pub(super) fn activation_bytes(&self, layout: &Layout, stage: &Stage) -> f64 {
        let Layout { pp, vpp, .. } = *layout;
        // The first stage has one micro-batch in flight for each stage, and the last stage has one. A virtual pipeline
        // has more, which are counted here in chunks, of which `vpp` make one micro-batch.
        let chunks = match (stage.is_first, vpp) {
            (true, 1) => pp,
            (true, _) => pp * vpp + pp - 1,
            (false, _) => pp * (vpp - 1) + 1,
        };
        let in_flight = chunks.min(self.micro_batches(layout) * vpp) as f64 / vpp as f64;
        in_flight * stage.layers * self.tokens_per_rank(layout) * self.stored_bytes_per_token(layout, layout.recompute)
    }

    /// Counts the bytes of a stage's logits and working buffers at their peak.
    fn temporary_bytes(&self, layout: &Layout, stage: &Stage) -> f64 {
        let model = &self.model;
        let tp = layout.tp as f64;
        let tokens = self.tokens_per_rank(layout);
        let per_logit = if self.stack.compiles_loss { FUSED_LOGIT_BYTES } else { self.stack.bytes_per_logit };
        let logits = if stage.is_first { 0.0 } else { tokens * model.vocab as f64 / tp * per_logit };
        // The backward pass rebuilds one layer's activations at a time, and their gradients double that. The logits are
        // freed by then, so only the larger of the two counts.
        let not_stored = self.stored_bytes_per_token(layout, Recompute::None)
            - self.stored_bytes_per_token(layout, layout.recompute);
        let recomputed = 2.0 * tokens * not_stored;
        let peak = logits.max(recomputed);
        if self.stack.kernels != Kernels::TransformerEngine {
            return peak;
        }
        // Transformer Engine keeps a placeholder gradient in bf16 for each shape of matrix.
        let matrices = model.attention_matrices(tp).chain(model.mlp_matrices(model.dense_width() / tp));
        let output_layer = if stage.is_first { 0.0 } else { model.embedding_parameters() / tp };
        peak + 2.0 * (matrices.map(Matrix::size).sum::<f64>() + output_layer)
    }
}

impl Memory {
    /// Predicts the memory of the first and the last stage, and returns the larger.
    pub(super) fn of(workload: &Workload, layout: &Layout) -> Self {
        let [first, last] = workload.end_stages(layout).map(|stage| Self::of_stage(workload, layout, &stage));
        if first.total > last.total { first } else { last }
    }

    /// The memory that PyTorch reports as allocated.
    pub(super) fn allocated(&self) -> f64 {
        self.total - self.overhead
    }

    fn of_stage(workload: &Workload, layout: &Layout, stage: &Stage) -> Self {
        let all = stage.parameters();
        let updated = workload.updated_parameters(layout, stage);
        let (weights, gradients, optimizer) = match layout.sharding {
            // Every parameter has a bf16 weight and an fp32 gradient. Those that this device updates also have an fp32
            // weight and Adam's two moments.
            Sharding::None | Sharding::Optimizer => (2.0 * all, 4.0 * all, 12.0 * updated),
            // FSDP holds its shard of the weights and gradients in fp32. In a pipeline it also holds all of the stage's
            // weights and gradients, because it does not shard them again between micro-batches.
            Sharding::Fsdp if layout.pp > 1 => (4.0 * updated + 2.0 * all, 4.0 * (updated + all), 8.0 * updated),
            // Without a pipeline, only the embedding and one layer count as gathered.
            Sharding::Fsdp => {
                let embedding = workload.model.embedding_parameters() / layout.tp as f64;
                let layer = (all - embedding).max(0.0) / stage.layers;
                (4.0 * updated + 4.0 * (embedding + layer), 4.0 * updated, 8.0 * updated)
            }
        };
        let activations = workload.activation_bytes(layout, stage);
        let temporary = workload.temporary_bytes(layout, stage);
        let allocated = weights + gradients + optimizer + activations + temporary;
        let overhead = (RESERVED_PER_ALLOCATED - 1.0) * allocated + DRIVER_BYTES;
        Self { weights, gradients, optimizer, activations, temporary, overhead, total: allocated + overhead }
    }
}
