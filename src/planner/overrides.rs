//! Translates a layout into overrides for Megatron-Bridge's command line.

use std::fmt;

use super::{Layout, Recompute, Sharding, Workload};

/// Megatron's FSDP shards nothing until it is given a strategy. It also supports only one checkpoint format, which
/// Bridge 0.2 cannot save in the background.
const FSDP_OVERRIDES: [&str; 4] = [
    "ddp.use_megatron_fsdp=true",
    "ddp.data_parallel_sharding_strategy=optim_grads_params",
    "checkpoint.ckpt_format=fsdp_dtensor",
    "checkpoint.async_save=false",
];

impl Workload {
    /// Returns the overrides that make Bridge use `layout`. They include settings that are at their defaults, so that
    /// nothing of the recipe's own layout remains.
    pub fn overrides(&self, layout: &Layout) -> Vec<String> {
        let has_experts = self.model.experts.is_some();
        let mlp_modules = if !has_experts {
            "[mlp]"
        } else if self.model.has_dense_layers() {
            "[mlp,moe]"
        } else {
            "[moe]"
        };
        let [granularity, method, layers, modules] = match layout.recompute {
            Recompute::None => ["null"; 4],
            Recompute::Selective => ["selective", "null", "null", "[core_attn]"],
            Recompute::Mlp | Recompute::SelectiveOp => ["selective", "null", "null", mlp_modules],
            Recompute::Full => ["full", "uniform", "1", "null"],
        };
        let extra_layers = self.extra_layers(layout).unwrap_or(0);
        let sequence_parallel = layout.tp > 1 && layout.sequence_parallel;
        let is_sharded = layout.sharding != Sharding::None;
        let settings: [(&str, &dyn fmt::Display); 20] = [
            ("model.tensor_model_parallel_size", &layout.tp),
            ("model.pipeline_model_parallel_size", &layout.pp),
            ("model.virtual_pipeline_model_parallel_size", if layout.vpp > 1 { &layout.vpp } else { &"null" }),
            ("model.context_parallel_size", &layout.cp),
            ("model.expert_model_parallel_size", &layout.ep),
            ("model.expert_tensor_parallel_size", if has_experts { &1 } else { &"null" }),
            ("model.sequence_parallel", &sequence_parallel),
            ("model.tp_comm_overlap", &(sequence_parallel && self.stack.overlaps_tp)),
            ("model.account_for_loss_in_pipeline_split", &(extra_layers >= 1)),
            ("model.account_for_embedding_in_pipeline_split", &(extra_layers == 2)),
            ("model.recompute_granularity", &granularity),
            ("model.recompute_method", &method),
            ("model.recompute_num_layers", &layers),
            ("model.recompute_modules", &modules),
            ("train.micro_batch_size", &layout.micro_batch),
            ("train.global_batch_size", &self.global_batch),
            ("optimizer.use_distributed_optimizer", &is_sharded),
            ("ddp.use_distributed_optimizer", &is_sharded),
            ("ddp.overlap_grad_reduce", &self.stack.overlaps_communication),
            ("ddp.overlap_param_gather", &(is_sharded && self.stack.overlaps_communication)),
        ];
        let mut overrides: Vec<String> = settings.into_iter().map(|(key, value)| format!("{key}={value}")).collect();
        if layout.sharding == Sharding::Fsdp {
            overrides.extend(FSDP_OVERRIDES.map(str::to_owned));
        }
        overrides
    }
}
