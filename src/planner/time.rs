//! How long a step takes: each kernel by its arithmetic and its bytes, each collective by its bytes and its slowest link.

use serde::Serialize;

use super::memory::Stage;
use super::model::Matrix;
use super::{Kernels, Layout, Recompute, Sharding, Workload};

/// Of a collective that runs beside a matrix product, this share still shows.
const NOT_HIDDEN: f64 = 0.4;
const COLLECTIVE_LATENCY: f64 = 20e-6;
/// PyTorch's own flash attention is the second version, which does not use Hopper's instructions.
const SECOND_FLASH: f64 = 0.6;
/// Kernels that are not fused pass over their data this much more often.
const UNFUSED: f64 = 2.5;
/// Outside Transformer Engine, a cast to FP8 reads its tensor for the scale, and again for the cast.
const CASTS_APART: f64 = 3.0;
/// Routing, sorting and sending tokens take as many launches as this many dense layers.
const ROUTING_LAUNCHES: f64 = 3.0;
/// What an optimizer step reads and writes of a parameter, with clipping and casts.
const UPDATE_BYTES: f64 = 48.0;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Time {
    pub compute: f64,
    /// What is not hidden behind the compute.
    pub communication: f64,
    pub bubble: f64,
    pub total: f64,
}

struct Clock<'a> {
    job: &'a Workload,
    layout: &'a Layout,
    tokens: f64,
}

/// Of one layer and one micro-batch, forward and backward.
struct Cost {
    compute: f64,
    communication: f64,
}

impl Time {
    pub(super) fn of(job: &Workload, layout: &Layout) -> Self {
        let clock = Clock { job, layout, tokens: job.tokens(layout) };
        let (layer, [first, last], head) = (clock.layer(), job.stages(layout), clock.head());
        let (count, most) = (job.micro_batches(layout) as f64, job.model.layers.div_ceil(layout.pp) as f64);
        let each = layer.compute + layer.communication;
        let (layers, head) = if last.layers * each + head > most * each { (last.layers, head) } else { (most, 0.0) };
        let (compute, hops) = (layers * layer.compute + head, clock.between_stages());

        let bubble = (layout.pp - 1) as f64 * (most * each + hops) / layout.vpp as f64;
        let update = clock.memory(UPDATE_BYTES * job.updated(layout, &first) + 4.0 * (first.dense + first.experts));
        let communication = count * (layers * layer.communication + hops) + clock.among_replicas(&first, compute);
        let compute = count * compute + update;
        Self { compute, communication, bubble, total: compute + communication + bubble }
    }
}

impl Clock<'_> {
    fn arithmetic(&self, flops: f64, efficiency: f64) -> f64 {
        flops / (self.job.hardware.tflops * 1e12 * efficiency)
    }

    fn memory(&self, bytes: f64) -> f64 {
        bytes / (self.job.hardware.memory_gb_per_second * 1e9 * self.job.hardware.efficiency.memory)
    }

    fn link(&self) -> f64 {
        self.job.hardware.link_gb_per_second * 1e9 * self.job.hardware.efficiency.link
    }

    fn network(&self) -> f64 {
        self.job.hardware.network_gb_per_second * 1e9 * self.job.hardware.efficiency.network
    }

    /// How many of a group, whose ranks are `stride` apart, share a node.
    fn in_a_node(&self, size: f64, stride: u64) -> f64 {
        (self.job.hardware.devices_per_node as f64 / stride as f64).floor().clamp(1.0, size)
    }

    /// An all-gather or a reduce-scatter. A ring leaves a node by as many ports as it has ranks there.
    fn collective(&self, bytes: f64, size: f64, stride: u64) -> f64 {
        let together = self.in_a_node(size, stride);
        let speed = if together < size { self.link().min(together * self.network()) } else { self.link() };
        if size > 1.0 { bytes * (size - 1.0) / size / speed + COLLECTIVE_LATENCY } else { 0.0 }
    }

    fn product(&self, rows: f64, Matrix { inputs, outputs }: Matrix, fp8: bool) -> f64 {
        let efficiency = self.job.hardware.efficiency;
        let efficiency = efficiency.matmul * if fp8 { 2.0 * efficiency.fp8 } else { 1.0 };
        let passes = match self.job.stack.kernels {
            Kernels::Compiled | Kernels::Eager if fp8 => CASTS_APART,
            _ => 1.0,
        };
        let bytes = passes * 2.0 * (rows * (inputs + outputs) + inputs * outputs);
        if inputs * outputs > 0.0 {
            self.arithmetic(2.0 * rows * inputs * outputs, efficiency) + self.memory(bytes)
        } else {
            0.0
        }
    }

    fn products(&self, rows: f64, matrices: impl IntoIterator<Item = Matrix>) -> f64 {
        matrices.into_iter().map(|matrix| self.product(rows, matrix, self.job.fp8)).sum()
    }

    /// Norms, residuals, rotations and activations.
    fn elementwise(&self, bytes_per_token: f64) -> f64 {
        self.memory(
            self.tokens * bytes_per_token * if self.job.stack.kernels == Kernels::Eager { UNFUSED } else { 1.0 },
        )
    }

    /// Forward and backward.
    fn scores(&self) -> [f64; 2] {
        let (Workload { model, hardware, stack, .. }, tp) = (self.job, self.layout.tp as f64);
        let ([queries, _, _, result], pairs) = (model.widths(), self.tokens * self.job.sequence_length as f64);
        let flops = 2.0 * pairs * (queries + result) / tp;
        if stack.kernels == Kernels::Classic {
            let scores = pairs * model.heads as f64 / tp;
            return [(1.0, 13.0), (2.0, 19.0)].map(|(products, bytes)| {
                self.arithmetic(products * flops, hardware.efficiency.matmul) + self.memory(bytes * scores)
            });
        }
        let is_older = stack.kernels != Kernels::TransformerEngine && hardware.has_fp8;
        // Half the pairs are masked, and the backward pass computes the scores again.
        let forward =
            self.arithmetic(flops / 2.0, hardware.efficiency.attention * if is_older { SECOND_FLASH } else { 1.0 });
        [forward, 2.5 * forward]
    }

    fn layer(&self) -> Cost {
        let (Workload { model, hardware, stack, .. }, layout) = (self.job, self.layout);
        let (tp, split, hidden) = (layout.tp as f64, layout.sequence_split(), model.hidden as f64);
        let (routed, [queries, keys, ..]) = (model.moe_share() * model.top_k(), model.widths());
        let local_experts = model.experts.unwrap_or(1) as f64 / layout.ep as f64;
        let launch = hardware.efficiency.launch * 1e-3;

        let norms = if stack.kernels == Kernels::Classic { 22.0 } else { 20.0 } * hidden / split;
        let attention = self.products(self.tokens, model.attention(tp))
            + self.elementwise(norms + 4.0 * (queries + keys) / tp)
            + launch / 2.0;
        let each_expert =
            self.products(self.tokens * model.top_k() / tp / local_experts, model.mlp(model.expert_ffn()));
        let width = (model.dense_width() + routed * model.expert_ffn()) / tp;
        let mlp = self.products(self.tokens, model.mlp(model.dense_width() / tp))
            + model.moe_share() * (local_experts * each_expert + ROUTING_LAUNCHES * launch)
            + self.elementwise(2.0 * (model.gates() + 1.0) * width + 16.0 * routed * hidden / tp)
            + launch / 2.0;
        let [scores, scores_backward] = self.scores();
        let (again, passes) = match layout.recompute {
            Recompute::None => (0.0, 2.0),
            Recompute::Selective if stack.kernels == Kernels::Classic => (scores, 2.0),
            Recompute::Selective => (0.0, 2.0),
            Recompute::Mlp => (mlp, 2.5),
            Recompute::SelectiveOp => ((attention + mlp) / 2.0, 2.0),
            Recompute::Full => (attention + scores + mlp, 3.0),
        };
        // Each micro-batch adds to the gradients in fp32.
        let accumulation =
            self.memory(6.0 * (model.layer_parameters(tp) + model.expert_parameters() / layout.ep as f64));
        let compute = 3.0 * (attention + mlp) + scores + scores_backward + again + accumulation;
        // Each expert's products are launched one by one, and small ones finish before the next is launched.
        let compute = compute.max(3.0 * model.moe_share() * (ROUTING_LAUNCHES + local_experts) * launch);

        // A pass gathers and scatters around attention, and again around a dense MLP.
        let around = if model.dense_width() > 0.0 { 4.0 } else { 2.0 };
        let shown = if stack.overlaps_tp && layout.sequence_parallel { NOT_HIDDEN } else { 1.0 };
        let tensor = shown * around * self.collective(2.0 * self.tokens * hidden, tp, 1);
        Cost {
            compute,
            communication: passes * (tensor + self.among_experts()) + self.along_the_context(scores + scores_backward),
        }
    }

    /// There and back, in one pass. A token crosses the network once for each node that it needs.
    fn among_experts(&self) -> f64 {
        let (model, size) = (&self.job.model, self.layout.ep as f64);
        let (bytes, nodes) =
            (2.0 * self.tokens * model.hidden as f64 / self.layout.tp as f64, size / self.in_a_node(size, 1));
        let within = bytes * model.top_k() * (size - 1.0) / size / self.link();
        let across = bytes * (nodes - 1.0) * (1.0 - (1.0 - 1.0 / nodes).powf(model.top_k())) / self.network();
        if size > 1.0 { 2.0 * model.moe_share() * (within + across + COLLECTIVE_LATENCY) } else { 0.0 }
    }

    /// Forward and backward. A ring hides behind attention, which pays for its pieces with launches of their own.
    fn along_the_context(&self, attention: f64) -> f64 {
        let (Layout { tp, cp, .. }, [queries, keys, values, result]) = (*self.layout, self.job.model.widths());
        let per_width = 2.0 * self.tokens / tp as f64;
        if self.job.stack.all_to_all {
            return 2.0 * self.collective(per_width * (queries + keys + values + result), cp as f64, tp);
        }
        let ring = 3.0 * self.collective(per_width * (keys + values) * cp as f64, cp as f64, tp);
        let merging = self.memory(4.0 * per_width * (queries + result)) + self.job.hardware.efficiency.launch * 1e-3;
        (ring - attention).max(0.0) + (cp - 1) as f64 * merging
    }

    fn head(&self) -> f64 {
        let (model, tp) = (&self.job.model, self.layout.tp as f64);
        let table = Matrix { inputs: model.hidden as f64, outputs: model.vocab as f64 / tp };
        let loss = self.memory(self.tokens * table.outputs * 4.0 * self.job.stack.bytes_per_logit);
        3.0 * self.product(self.tokens, table, false) + loss + self.memory(12.0 * table.size())
    }

    /// Of one micro-batch, there and back through each of a stage's chunks.
    fn between_stages(&self) -> f64 {
        let (Layout { tp, pp, vpp, .. }, job) = (*self.layout, self.job);
        let speed = if job.devices <= job.hardware.devices_per_node { self.link() } else { self.network() };
        let hop = 2.0 * self.tokens * job.model.hidden as f64 / tp as f64 / speed + COLLECTIVE_LATENCY;
        // Only chunks give a stage other work to do meanwhile.
        let shown = if job.stack.overlaps && vpp > 1 { NOT_HIDDEN } else { 1.0 };
        if pp > 1 { 2.0 * shown * vpp as f64 * hop } else { 0.0 }
    }

    /// Of a whole step. `micro_batch` is the compute that it can hide behind.
    fn among_replicas(&self, stage: &Stage, micro_batch: f64) -> f64 {
        let (job, layout, [dense, experts]) = (self.job, self.layout, self.job.replicas(self.layout));
        let pass = |bytes: f64| {
            self.collective(bytes * stage.dense, dense, layout.tp)
                + if stage.experts > 0.0 { self.collective(bytes * stage.experts, experts, layout.ep) } else { 0.0 }
        };
        let (time, times) = match layout.sharding {
            Sharding::None => (2.0 * pass(4.0), 1),
            Sharding::Fsdp if layout.pp == 1 => (pass(4.0) + 2.0 * pass(2.0), job.micro_batches(layout)),
            Sharding::Optimizer | Sharding::Fsdp => (pass(4.0) + pass(2.0), 1),
        };
        let hidden =
            if job.stack.overlaps { (time * (1.0 - 1.0 / stage.layers.max(2.0))).min(micro_batch) } else { 0.0 };
        times as f64 * (time - hidden)
    }
}
