//! Reads a model from a Hugging Face `config.json`.
//!
//! That file leaves much of a model's shape to the Python code for its `model_type`, so those parts are inferred from
//! the type here.

use serde_json::Value;

use super::{Fields, ModelFile, NOT_A_TRANSFORMER};
use crate::planner::model::{Latent, Model};

/// The model types that have LayerNorm, biases and an MLP without a gate.
const LIKE_GPT2: [&str; 7] = ["gpt2", "gpt_neox", "gpt_bigcode", "gptj", "opt", "bloom", "starcoder2"];
/// The entries of `layer_types` that can be planned.
const ATTENTION_LAYERS: [&str; 3] = ["full_attention", "sliding_attention", "chunked_attention"];

pub fn read(json: &Value) -> Result<ModelFile, String> {
    let fields = Fields(json.get("text_config").unwrap_or(json));
    let model_type = fields.text(&["model_type"]);
    let is_unsupported = |layer: &Value| layer.as_str().is_some_and(|layer| !ATTENTION_LAYERS.contains(&layer));
    if fields.0["layer_types"].as_array().is_some_and(|layers| layers.iter().any(is_unsupported))
        || fields.find(&["hybrid_override_pattern"]).is_some()
    {
        return Err(format!("its layer_types show that the model {NOT_A_TRANSFORMER}"));
    }
    let is_like_gpt2 = LIKE_GPT2.contains(&model_type);
    let layers = fields.number(&["num_hidden_layers", "n_layer", "num_layers"])?;

    let experts =
        fields.optional(&["num_experts", "num_local_experts", "n_routed_experts"])?.filter(|experts| *experts > 1);
    let is_moe = experts.is_some();
    let if_moe = |names| if is_moe { fields.optional(names) } else { Ok(None) };
    let expert_ffn = if_moe(&["moe_intermediate_size"])?;
    // Models mark their dense layers in three ways: a count at the start, an interval, or a list.
    let leading_dense = if_moe(&["first_k_dense_replace"])?.unwrap_or(0);
    let moe_interval = if_moe(&["decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq"])?.unwrap_or(1);
    let listed_dense = fields.0["mlp_only_layers"].as_array().map_or(0, Vec::len) as u64;
    let moe_layers = (layers.saturating_sub(leading_dense) / moe_interval).saturating_sub(listed_dense);
    let shared_experts_width = if_moe(&["n_shared_experts"])?.unwrap_or(0) * expert_ffn.unwrap_or(0);

    let latent = match fields.optional(&["kv_lora_rank"])? {
        Some(kv_rank) => Some(Latent {
            kv_rank,
            rope_dim: fields.number(&["qk_rope_head_dim"])?,
            v_dim: fields.number(&["v_head_dim"])?,
            q_rank: fields.optional(&["q_lora_rank"])?,
        }),
        None => None,
    };
    let model = Model {
        layers,
        hidden: fields.number(&["hidden_size", "n_embd", "d_model"])?,
        heads: fields.number(&["num_attention_heads", "n_head"])?,
        vocab: fields.number(&["padded_vocab_size", "vocab_size"]).map_err(|why| why.replace("padded_", ""))?,
        ffn: fields.optional(&["intermediate_size", "n_inner", "ffn_hidden_size", "ffn_dim"])?,
        kv_heads: fields.optional(&["num_key_value_heads", "multi_query_group_num"])?,
        head_dim: fields.optional(&["qk_nope_head_dim", "head_dim", "kv_channels"])?,
        gated_mlp: !is_like_gpt2,
        tied_embeddings: fields
            .flag(&["tie_word_embeddings"])
            .unwrap_or(is_like_gpt2 || model_type.starts_with("gemma")),
        bias: is_like_gpt2,
        qkv_bias: fields
            .flag(&["attention_bias", "qkv_bias", "add_qkv_bias"])
            .unwrap_or(model_type.starts_with("qwen2")),
        layer_norm: is_like_gpt2,
        qk_norm: fields.flag(&["use_qk_norm"]).unwrap_or(model_type.starts_with("qwen3") || latent.is_some()),
        learned_positions: match fields.optional(&["n_positions"])? {
            // GPT-J has this field, but uses rotary embeddings.
            Some(positions) if model_type != "gptj" => positions,
            _ => 0,
        },
        experts,
        top_k: if is_moe { Some(fields.number(&["num_experts_per_tok", "moe_topk"])?) } else { None },
        expert_ffn,
        shared_expert_ffn: if_moe(&["shared_expert_intermediate_size"])?.unwrap_or(shared_experts_width),
        moe_layers: is_moe.then_some(moe_layers),
        latent,
    };
    Ok(ModelFile { model, ..ModelFile::default() })
}
