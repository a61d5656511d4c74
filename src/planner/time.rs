//! Predicts how long a training step takes.
//!
//! A kernel costs its arithmetic plus its memory traffic. A collective costs its bytes over its slowest link, plus a
//! fixed latency. Communication counts only as far as it is *exposed*, which means not overlapped with computation.
//! All times are in seconds.

use serde::Serialize;

use super::memory::Stage;
use super::model::{AttentionWidths, Matrix};
use super::{Kernels, Layout, Recompute, Sharding, Workload};

/// The fraction of a transfer that is still exposed when it overlaps with computation.
const EXPOSED_WHEN_OVERLAPPED: f64 = 0.4;
const COLLECTIVE_LATENCY: f64 = 20e-6;
/// The relative speed of PyTorch's own flash attention. It is version 2, which does not use Hopper's instructions.
const FLASH_ATTENTION_2_SPEED: f64 = 0.6;
/// The cost of flash attention's backward pass relative to its forward pass. It has to compute the scores again.
const FLASH_BACKWARD_COST: f64 = 2.5;
/// The cost of a forward and a backward pass together, relative to the forward pass.
const FORWARD_AND_BACKWARD: f64 = 3.0;
/// Kernels that are not fused pass over their data this many times as often.
const UNFUSED_PASSES: f64 = 2.5;
/// Outside Transformer Engine, an FP8 product passes over its tensors three times: for the scale, for the cast, and
/// for the product itself.
const SEPARATE_CAST_PASSES: f64 = 3.0;
/// Routing, sorting and sending tokens take as many kernel launches as this many dense layers.
const ROUTING_LAUNCHES: f64 = 3.0;
/// The bytes that an optimizer step reads and writes for each parameter, including clipping and casts.
const UPDATE_BYTES: f64 = 48.0;

/// The time of one training step, in seconds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct StepTime {
    pub compute: f64,
    /// Only the communication that does not overlap with computation.
    pub communication: f64,
    /// The time that a stage is idle while the pipeline fills and drains.
    pub bubble: f64,
    pub total: f64,
}

/// Computes the time of each part of a step, for one workload and layout.
struct CostModel<'a> {
    workload: &'a Workload,
    layout: &'a Layout,
    /// The tokens of one micro-batch on one rank.
    tokens: f64,
}

/// The time of one layer for one micro-batch, forward and backward.
struct LayerTime {
    compute: f64,
    communication: f64,
}

/// The time of computing one layer's attention scores and applying them to the values.
struct ScoresTime {
    forward: f64,
    backward: f64,
}

impl StepTime {
    pub(super) fn of(workload: &Workload, layout: &Layout) -> Self {
        let costs = CostModel { workload, layout, tokens: workload.tokens_per_rank(layout) };
        let [first, last] = workload.end_stages(layout);
        let micro_batches = workload.micro_batches(layout) as f64;
        let layer = costs.layer();
        let per_layer = layer.compute + layer.communication;
        let transfers = costs.pipeline_communication();

        // The slowest stage sets the speed. It is the last stage, with the output layer, or else the one with the most
        // layers.
        let max_layers = workload.model.layers.div_ceil(layout.pp) as f64;
        let output = costs.output_layer();
        let last_is_slowest = last.layers * per_layer + output > max_layers * per_layer;
        let (layers, output) = if last_is_slowest { (last.layers, output) } else { (max_layers, 0.0) };
        let micro_batch_compute = layers * layer.compute + output;

        // Filling and draining the pipeline takes one chunk's time for each further stage.
        let bubble = (layout.pp - 1) as f64 * (max_layers * per_layer + transfers) / layout.vpp as f64;
        // Once in each step, the optimizer updates its parameters, and there is one pass over all the fp32 gradients.
        let update_bytes = UPDATE_BYTES * workload.updated_parameters(layout, &first) + 4.0 * first.parameters();
        let compute = micro_batches * micro_batch_compute + costs.memory_traffic(update_bytes);
        let communication = micro_batches * (layers * layer.communication + transfers)
            + costs.data_parallel_communication(&first, micro_batch_compute);
        Self { compute, communication, bubble, total: compute + communication + bubble }
    }
}

/// The costs of single operations.
impl CostModel<'_> {
    fn arithmetic(&self, flops: f64, efficiency: f64) -> f64 {
        flops / (self.workload.hardware.tflops * 1e12 * efficiency)
    }

    fn memory_traffic(&self, bytes: f64) -> f64 {
        bytes / (self.workload.hardware.memory_gb_per_second * 1e9 * self.workload.hardware.efficiency.memory)
    }

    /// The time to launch the kernels of one dense layer's forward pass.
    fn launch(&self) -> f64 {
        self.workload.hardware.efficiency.launch_ms * 1e-3
    }

    /// The bytes per second that a device can really send within its node.
    fn link_speed(&self) -> f64 {
        self.workload.hardware.link_gb_per_second * 1e9 * self.workload.hardware.efficiency.link
    }

    /// The bytes per second that a device can really send to other nodes.
    fn network_speed(&self) -> f64 {
        self.workload.hardware.network_gb_per_second * 1e9 * self.workload.hardware.efficiency.network
    }

    /// How many ranks of a group share a node, if the group has `size` ranks that are `stride` apart.
    fn ranks_per_node(&self, size: f64, stride: u64) -> f64 {
        (self.workload.hardware.devices_per_node as f64 / stride as f64).floor().clamp(1.0, size)
    }

    /// The time of an all-gather or a reduce-scatter of `bytes` in total, among `size` ranks that are `stride` apart.
    fn collective(&self, bytes: f64, size: f64, stride: u64) -> f64 {
        if size <= 1.0 {
            return 0.0;
        }
        // A ring that spans nodes leaves each node through the network ports of all the ranks that it has there.
        let local_ranks = self.ranks_per_node(size, stride);
        let speed = if local_ranks < size {
            self.link_speed().min(local_ranks * self.network_speed())
        } else {
            self.link_speed()
        };
        bytes * (size - 1.0) / size / speed + COLLECTIVE_LATENCY
    }

    /// The time to multiply `rows` tokens by a matrix: the arithmetic, plus the traffic of the input, the output and
    /// the weights.
    fn matmul(&self, rows: f64, Matrix { inputs, outputs }: Matrix, fp8: bool) -> f64 {
        if inputs * outputs <= 0.0 {
            return 0.0;
        }
        let efficiency = self.workload.hardware.efficiency;
        let efficiency = efficiency.matmul * if fp8 { 2.0 * efficiency.fp8 } else { 1.0 };
        let passes = match self.workload.stack.kernels {
            Kernels::Compiled | Kernels::Eager if fp8 => SEPARATE_CAST_PASSES,
            _ => 1.0,
        };
        let bytes = passes * 2.0 * (rows * (inputs + outputs) + inputs * outputs);
        self.arithmetic(2.0 * rows * inputs * outputs, efficiency) + self.memory_traffic(bytes)
    }

    fn matmuls(&self, rows: f64, matrices: impl IntoIterator<Item = Matrix>) -> f64 {
        matrices.into_iter().map(|matrix| self.matmul(rows, matrix, self.workload.fp8)).sum()
    }

    /// The time of kernels that only move data: norms, residuals, rotary embeddings and activation functions.
    fn elementwise(&self, bytes_per_token: f64) -> f64 {
        let passes = if self.workload.stack.kernels == Kernels::Eager { UNFUSED_PASSES } else { 1.0 };
        self.memory_traffic(self.tokens * bytes_per_token * passes)
    }
}

/// The costs of the parts of the model, for one micro-batch.
impl CostModel<'_> {
    /// The forward time of a layer's attention block without the scores: its projections, the rotary embedding, the
    /// layer's norms and residuals, and half of the layer's launches.
    fn attention_forward(&self) -> f64 {
        let Workload { model, stack, .. } = self.workload;
        let tp = self.layout.tp as f64;
        let AttentionWidths { queries, keys, .. } = model.attention_widths();
        let bytes_per_hidden_value = if stack.kernels == Kernels::Classic { 22.0 } else { 20.0 };
        let norm_bytes = bytes_per_hidden_value * model.hidden as f64 / self.layout.sequence_split();
        let rotary_bytes = 4.0 * (queries + keys) / tp;
        self.matmuls(self.tokens, model.attention_matrices(tp))
            + self.elementwise(norm_bytes + rotary_bytes)
            + self.launch() / 2.0
    }

    fn scores(&self) -> ScoresTime {
        let Workload { model, hardware, stack, .. } = self.workload;
        let tp = self.layout.tp as f64;
        let AttentionWidths { queries, output, .. } = model.attention_widths();
        let token_pairs = self.tokens * self.workload.sequence_length as f64;
        let flops = 2.0 * token_pairs * (queries + output) / tp;
        if stack.kernels == Kernels::Classic {
            // Without flash attention, these are ordinary matrix products, and every score goes through memory.
            let scores = token_pairs * model.heads as f64 / tp;
            let pass = |flops: f64, bytes_per_score: f64| {
                self.arithmetic(flops, hardware.efficiency.matmul) + self.memory_traffic(bytes_per_score * scores)
            };
            return ScoresTime { forward: pass(flops, 13.0), backward: pass(2.0 * flops, 19.0) };
        }
        // Having FP8 stands for being Hopper or newer.
        let lags_hardware = stack.kernels != Kernels::TransformerEngine && hardware.has_fp8;
        let speed = if lags_hardware { FLASH_ATTENTION_2_SPEED } else { 1.0 };
        // Flash attention skips the half of the pairs that is masked.
        let forward = self.arithmetic(flops / 2.0, hardware.efficiency.attention * speed);
        ScoresTime { forward, backward: FLASH_BACKWARD_COST * forward }
    }

    /// The number of routed experts that one device holds of an MoE layer.
    fn local_experts(&self) -> f64 {
        self.workload.model.experts.unwrap_or(1) as f64 / self.layout.ep as f64
    }

    /// The forward time of a layer's MLP: the dense part, the routed experts, the activation function, the copying of
    /// tokens to and from their experts, and half of the layer's launches.
    fn mlp_forward(&self) -> f64 {
        let model = &self.workload.model;
        let tp = self.layout.tp as f64;
        let tokens_per_expert = self.tokens * model.top_k() / tp / self.local_experts();
        let one_expert = self.matmuls(tokens_per_expert, model.mlp_matrices(model.expert_ffn()));
        let activation_bytes = 2.0 * (model.up_projections() + 1.0) * (model.active_width() / tp);
        let routing_bytes = 16.0 * model.experts_per_token() * model.hidden as f64 / tp;
        self.matmuls(self.tokens, model.mlp_matrices(model.dense_width() / tp))
            + model.moe_share() * (self.local_experts() * one_expert + ROUTING_LAUNCHES * self.launch())
            + self.elementwise(activation_bytes + routing_bytes)
            + self.launch() / 2.0
    }

    fn layer(&self) -> LayerTime {
        let Workload { model, stack, .. } = self.workload;
        let layout = self.layout;
        let attention = self.attention_forward();
        let scores = self.scores();
        let mlp = self.mlp_forward();
        // The time spent recomputing, and how many passes through the layer communicate. Without recomputation those
        // are the forward and the backward pass.
        let (recomputation, passes) = match layout.recompute {
            Recompute::None => (0.0, 2.0),
            Recompute::Selective if stack.kernels == Kernels::Classic => (scores.forward, 2.0),
            Recompute::Selective => (0.0, 2.0),
            Recompute::Mlp => (mlp, 2.5),
            Recompute::SelectiveOp => ((attention + mlp) / 2.0, 2.0),
            Recompute::Full => (attention + scores.forward + mlp, 3.0),
        };
        // Each micro-batch adds its gradients to the fp32 totals.
        let parameters = model.layer_parameters(layout.tp as f64) + model.expert_parameters() / layout.ep as f64;
        let accumulation = self.memory_traffic(6.0 * parameters);
        let kernel_time =
            FORWARD_AND_BACKWARD * (attention + mlp) + scores.forward + scores.backward + recomputation + accumulation;
        // Each expert's products are launched separately. Small ones finish before the next is launched, and then the
        // launches determine the time.
        let launch_time =
            FORWARD_AND_BACKWARD * model.moe_share() * (ROUTING_LAUNCHES + self.local_experts()) * self.launch();
        LayerTime {
            compute: kernel_time.max(launch_time),
            communication: passes * (self.tensor_communication() + self.expert_communication())
                + self.context_communication(scores.forward + scores.backward),
        }
    }

    /// The time of the output layer, forward and backward: its product, which is never in FP8, the loss, and the
    /// memory traffic for the layer's parameters.
    fn output_layer(&self) -> f64 {
        let model = &self.workload.model;
        let matrix = Matrix { inputs: model.hidden as f64, outputs: model.vocab as f64 / self.layout.tp as f64 };
        let loss = self.memory_traffic(self.tokens * matrix.outputs * 4.0 * self.workload.stack.bytes_per_logit);
        FORWARD_AND_BACKWARD * self.matmul(self.tokens, matrix, false)
            + loss
            + self.memory_traffic(12.0 * matrix.size())
    }
}

/// The exposed communication of each kind of parallelism.
impl CostModel<'_> {
    /// The bytes of one micro-batch's hidden states, in bf16.
    fn hidden_state_bytes(&self) -> f64 {
        2.0 * self.tokens * self.workload.model.hidden as f64
    }

    /// The time for one pass through one layer. It has an all-gather and a reduce-scatter around attention, and another
    /// such pair around a dense MLP.
    fn tensor_communication(&self) -> f64 {
        let Workload { model, stack, .. } = self.workload;
        let collectives = if model.dense_width() > 0.0 { 4.0 } else { 2.0 };
        let exposed = if stack.overlaps_tp && self.layout.sequence_parallel { EXPOSED_WHEN_OVERLAPPED } else { 1.0 };
        exposed * collectives * self.collective(self.hidden_state_bytes(), self.layout.tp as f64, 1)
    }

    /// The time for one pass through one layer, in which tokens go to their experts and come back.
    fn expert_communication(&self) -> f64 {
        if self.layout.ep <= 1 {
            return 0.0;
        }
        let model = &self.workload.model;
        let ep = self.layout.ep as f64;
        let bytes = self.hidden_state_bytes() / self.layout.tp as f64;
        let within_nodes = bytes * model.top_k() * (ep - 1.0) / ep / self.link_speed();
        // A token crosses the network once for each other node that holds at least one of its experts.
        let nodes = ep / self.ranks_per_node(ep, 1);
        let chance_of_needing_a_node = 1.0 - (1.0 - 1.0 / nodes).powf(model.top_k());
        let across_nodes = bytes * (nodes - 1.0) * chance_of_needing_a_node / self.network_speed();
        2.0 * model.moe_share() * (within_nodes + across_nodes + COLLECTIVE_LATENCY)
    }

    /// The time for one layer, forward and backward. `scores_time` is the computation that a ring overlaps with.
    fn context_communication(&self, scores_time: f64) -> f64 {
        let Layout { tp, cp, .. } = *self.layout;
        let AttentionWidths { queries, keys, values, output } = self.workload.model.attention_widths();
        let bytes_per_width = 2.0 * self.tokens / tp as f64;
        if self.workload.stack.cp_all_to_all {
            // Each pass exchanges all the inputs of attention, and its output.
            return 2.0 * self.collective(bytes_per_width * (queries + keys + values + output), cp as f64, tp);
        }
        // The keys and values go around the ring in both passes, and their gradients do so in the backward pass.
        let ring = 3.0 * self.collective(bytes_per_width * (keys + values) * cp as f64, cp as f64, tp);
        // Each further piece of the sequence has its own launches, and its result has to be merged.
        let merging = self.memory_traffic(4.0 * bytes_per_width * (queries + output)) + self.launch();
        (ring - scores_time).max(0.0) + (cp - 1) as f64 * merging
    }

    /// The time for one micro-batch, which each chunk of a stage passes on once forward and once backward.
    fn pipeline_communication(&self) -> f64 {
        let Layout { tp, pp, vpp, .. } = *self.layout;
        if pp <= 1 {
            return 0.0;
        }
        let Workload { devices, hardware, stack, .. } = self.workload;
        let speed = if *devices <= hardware.devices_per_node { self.link_speed() } else { self.network_speed() };
        let transfer = self.hidden_state_bytes() / tp as f64 / speed + COLLECTIVE_LATENCY;
        // Only a virtual pipeline gives a stage other work to do during a transfer.
        let exposed = if stack.overlaps_communication && vpp > 1 { EXPOSED_WHEN_OVERLAPPED } else { 1.0 };
        2.0 * exposed * vpp as f64 * transfer
    }

    /// The time for a whole step to reduce the gradients and gather the weights.
    fn data_parallel_communication(&self, stage: &Stage, micro_batch_compute: f64) -> f64 {
        let Self { workload, layout, .. } = self;
        let replicas = workload.replicas(layout);
        let over_all_parameters = |bytes_each: f64| {
            let dense = self.collective(bytes_each * stage.dense_parameters, replicas.dense, layout.tp);
            if stage.expert_parameters > 0.0 {
                dense + self.collective(bytes_each * stage.expert_parameters, replicas.experts, layout.ep)
            } else {
                dense
            }
        };
        let gradients = over_all_parameters(4.0);
        let weights = over_all_parameters(2.0);
        let (time, repeats) = match layout.sharding {
            // An all-reduce is a reduce-scatter followed by an all-gather.
            Sharding::None => (2.0 * gradients, 1),
            // In every micro-batch, the weights are gathered for each pass and the gradients are reduced.
            Sharding::Fsdp if layout.pp == 1 => (gradients + 2.0 * weights, workload.micro_batches(layout)),
            Sharding::Optimizer | Sharding::Fsdp => (gradients + weights, 1),
        };
        // All but one layer's share can overlap with the computation of one micro-batch.
        let overlapped = if workload.stack.overlaps_communication {
            (time * (1.0 - 1.0 / stage.layers.max(2.0))).min(micro_batch_compute)
        } else {
            0.0
        };
        repeats as f64 * (time - overlapped)
    }
}
