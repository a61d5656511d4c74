//! What the fullest device holds at its peak. Nothing here is fitted: it counts tensors.

use serde::Serialize;

use super::model::Matrix;
use super::{Kernels, Layout, Recompute, Sharding, Workload};

pub const GIB: f64 = (1_u64 << 30) as f64;
/// What PyTorch's allocator reserves beyond what is in use: the median of SimuMax's 43 runs.
pub const RESERVED: f64 = 1.04;
/// A fused loss holds only the logits and their gradient, both in bf16.
pub const FUSED_LOGIT_BYTES: f64 = 4.0;
/// The CUDA context and NCCL's buffers, which PyTorch does not count.
const CONTEXT: f64 = 3.0 * GIB;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Memory {
    pub weights: f64,
    pub gradients: f64,
    pub optimizer: f64,
    pub activations: f64,
    /// The logits, and working buffers.
    pub temporary: f64,
    /// The allocator's slack, and the driver's own.
    pub overhead: f64,
    pub total: f64,
}

/// One device's part of one stage.
pub struct Stage {
    pub layers: f64,
    pub dense: f64,
    pub experts: f64,
}

impl Workload {
    /// The first and the last, since the others hold less and do less, but for a layer or so.
    pub(super) fn stages(&self, layout: &Layout) -> [Stage; 2] {
        let (model, tp, ends) = (&self.model, layout.tp as f64, self.ends_as_layers(layout).unwrap_or(0));
        let most = (model.layers + ends).div_ceil(layout.pp);
        let tables = if layout.pp == 1 && !model.tied_embeddings { 2.0 } else { 1.0 };
        [most - ends / 2, most - ends.min(1)].map(|layers| Stage {
            layers: layers as f64,
            dense: layers as f64 * model.layer_parameters(tp) + tables * model.embedding() / tp,
            experts: layers as f64 * model.expert_parameters() / layout.ep as f64,
        })
    }

    /// How many devices have the same dense parameters, and the same experts.
    pub(super) fn replicas(&self, layout: &Layout) -> [f64; 2] {
        [self.data_parallel(layout) * layout.cp, (self.devices / layout.pp / layout.ep).max(1)]
            .map(|count| count as f64)
    }

    /// The parameters of a stage that one device's optimizer updates.
    pub(super) fn updated(&self, layout: &Layout, stage: &Stage) -> f64 {
        let [dense, experts] = if layout.sharding == Sharding::None { [1.0; 2] } else { self.replicas(layout) };
        stage.dense / dense + stage.experts / experts
    }

    /// Bytes that one layer keeps of one token for its backward pass.
    fn kept(&self, layout: &Layout, recompute: Recompute) -> f64 {
        let (model, tp, split) = (&self.model, layout.tp as f64, layout.sequence_split());
        let (hidden, [queries, keys, values, result]) = (model.hidden as f64, model.widths());
        let is_classic = self.stack.kernels == Kernels::Classic;
        // In FP8, a matrix's input is kept as it was cast.
        let input = if self.fp8 && self.stack.kernels == Kernels::TransformerEngine { 1.0 } else { 2.0 };
        let norms = (4.0 + 2.0 * input + if is_classic { 2.0 } else { 0.0 }) * hidden / split;
        let attention = 2.0 * (queries + keys + values + result) / tp;
        let scores = if is_classic { 5.0 * model.heads as f64 * self.sequence_length as f64 / tp } else { 0.0 };
        let routed = model.moe_share() * model.top_k();
        let width = (model.dense_width() + routed * model.expert_ffn()) / tp;
        let mlp = (2.0 * model.gates() + input) * width + routed * input * hidden / split;
        match recompute {
            Recompute::None => norms + attention + scores + mlp,
            Recompute::Selective => norms + attention + mlp,
            Recompute::Mlp => norms + attention + scores,
            Recompute::SelectiveOp => 4.0 * hidden / split + 2.0 * ((queries + values + result) / tp + width),
            Recompute::Full => 2.0 * hidden / split,
        }
    }

    /// The first stage has a micro-batch under way for each stage, and more with chunks.
    pub(super) fn activations(&self, layout: &Layout, stage: &Stage, is_the_first: bool) -> f64 {
        let Layout { pp, vpp, .. } = *layout;
        let chunks = match (is_the_first, vpp) {
            (true, 1) => pp,
            (true, _) => pp * vpp + pp - 1,
            (false, _) => pp * (vpp - 1) + 1,
        };
        let under_way = chunks.min(self.micro_batches(layout) * vpp) as f64 / vpp as f64;
        under_way * stage.layers * self.tokens(layout) * self.kept(layout, layout.recompute)
    }
}

impl Memory {
    pub(super) fn of(job: &Workload, layout: &Layout) -> Self {
        let [first, last] = job.stages(layout);
        let [first, last] = [Self::at(job, layout, &first, true), Self::at(job, layout, &last, false)];
        if first.total > last.total { first } else { last }
    }

    pub(super) fn allocated(&self) -> f64 {
        self.total - self.overhead
    }

    fn at(job: &Workload, layout: &Layout, stage: &Stage, is_the_first: bool) -> Self {
        let (model, tp, tokens) = (&job.model, layout.tp as f64, job.tokens(layout));
        let (own, updated, table) = (stage.dense + stage.experts, job.updated(layout, stage), model.embedding() / tp);
        let layer = (own - table).max(0.0) / stage.layers;
        let (weights, gradients, optimizer) = match layout.sharding {
            // Between micro-batches of a pipeline, nothing is sharded again.
            Sharding::Fsdp if layout.pp > 1 => (4.0 * updated + 2.0 * own, 4.0 * (updated + own), 8.0 * updated),
            Sharding::Fsdp => (4.0 * updated + 4.0 * (table + layer), 4.0 * updated, 8.0 * updated),
            _ => (2.0 * own, 4.0 * own, 12.0 * updated),
        };

        let per_logit = if job.stack.compiles_the_loss { FUSED_LOGIT_BYTES } else { job.stack.bytes_per_logit };
        let logits = if is_the_first { 0.0 } else { tokens * model.vocab as f64 / tp * per_logit };
        // One layer is whole again in the backward pass, with its gradients, once the logits are gone.
        let again = 2.0 * tokens * (job.kept(layout, Recompute::None) - job.kept(layout, layout.recompute));
        // Transformer Engine keeps a stand-in gradient for each shape of matrix.
        let shapes = model.attention(tp).chain(model.mlp(model.dense_width() / tp)).map(Matrix::size).sum::<f64>();
        let stand_ins = match job.stack.kernels {
            Kernels::TransformerEngine => 2.0 * (shapes + if is_the_first { 0.0 } else { table }),
            _ => 0.0,
        };
        let (activations, temporary) = (job.activations(layout, stage, is_the_first), logits.max(again) + stand_ins);
        let allocated = weights + gradients + optimizer + activations + temporary;
        let overhead = (RESERVED - 1.0) * allocated + CONTEXT;
        Self { weights, gradients, optimizer, activations, temporary, overhead, total: allocated + overhead }
    }
}
