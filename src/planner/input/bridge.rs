//! The `run_config.yaml` in a checkpoint of Megatron-Bridge's.

use serde_json::Value;

use super::{Fields, Input, NOT_A_TRANSFORMER};
use crate::planner::model::{Latent, Model};

pub fn read(yaml: &Value) -> Result<Input, String> {
    let fields = Fields(yaml.get("model").ok_or("`model` is missing, so it is not a checkpoint's run_config.yaml")?);
    if let Some((name, _)) = fields.find(&["hybrid_override_pattern", "hybrid_layer_pattern", "linear_attention_freq"])
    {
        return Err(format!("by its {name}, it {NOT_A_TRANSFORMER}"));
    }
    let (layers, experts) = (fields.number(&["num_layers"])?, fields.optional(&["num_moe_experts"])?);
    let of_experts = |names| experts.map_or(Ok(None), |_| fields.optional(names));
    let moe_layers = match fields.0["moe_layer_freq"].as_array() {
        Some(pattern) => experts.map(|_| pattern.iter().filter(|is_moe| **is_moe == 1).count() as u64),
        None => of_experts(&["moe_layer_freq"])?.map(|every| layers.div_ceil(every)),
    };
    let latent = |_| {
        let [kv_rank, rope_dim, v_dim] =
            ["kv_lora_rank", "qk_pos_emb_head_dim", "v_head_dim"].map(|name| fields.number(&[name]));
        Ok::<_, String>(Latent {
            q_rank: fields.optional(&["q_lora_rank"])?,
            kv_rank: kv_rank?,
            rope_dim: rope_dim?,
            v_dim: v_dim?,
        })
    };
    let latent = fields.flag(&["multi_latent_attention"]).filter(|is_on| *is_on).map(latent).transpose()?;
    let (is_on, sequence_length) = (|name| fields.flag(&[name]) == Some(true), fields.optional(&["seq_length"])?);
    let has_positions = fields.text(&["position_embedding_type"]) == "learned_absolute";
    let model = Model {
        layers,
        hidden: fields.number(&["hidden_size"])?,
        heads: fields.number(&["num_attention_heads"])?,
        vocab: fields.number(&["vocab_size"])?,
        ffn: fields.optional(&["ffn_hidden_size"])?,
        kv_heads: fields.optional(&["num_query_groups"])?,
        head_dim: fields.optional(if latent.is_some() { &["qk_head_dim"] } else { &["kv_channels"] })?,
        gated_mlp: is_on("gated_linear_unit"),
        tied_embeddings: is_on("share_embeddings_and_output_weights"),
        bias: is_on("add_bias_linear"),
        qkv_bias: is_on("add_qkv_bias"),
        layer_norm: fields.text(&["normalization"]) != "RMSNorm",
        qk_norm: is_on("qk_layernorm"),
        learned_positions: sequence_length.filter(|_| has_positions).unwrap_or(0),
        experts,
        top_k: of_experts(&["moe_router_topk"])?,
        expert_ffn: of_experts(&["moe_ffn_hidden_size"])?,
        shared_expert_ffn: of_experts(&["moe_shared_expert_intermediate_size"])?.unwrap_or(0),
        moe_layers,
        latent,
    };
    let global_batch = Fields(&yaml["train"]).optional(&["global_batch_size"])?;
    Ok(Input { model, global_batch, sequence_length, ..Input::default() })
}
