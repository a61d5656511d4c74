//! A Hugging Face `config.json`. Much of a model's shape is in the code for its `model_type`.

use serde_json::Value;

use super::{Fields, Input, NOT_A_TRANSFORMER};
use crate::planner::model::{Latent, Model};

/// These have LayerNorm, biases and a plain MLP.
const LIKE_GPT2: [&str; 7] = ["gpt2", "gpt_neox", "gpt_bigcode", "gptj", "opt", "bloom", "starcoder2"];

pub fn read(json: &Value) -> Result<Input, String> {
    let fields = Fields(json.get("text_config").unwrap_or(json));
    let kind = fields.text(&["model_type"]);
    let is_attached_job = |layer: &Value| {
        layer
            .as_str()
            .is_some_and(|layer| !["full_attention", "sliding_attention", "chunked_attention"].contains(&layer))
    };
    if fields.0["layer_types"].as_array().is_some_and(|layers| layers.iter().any(is_attached_job))
        || fields.find(&["hybrid_override_pattern"]).is_some()
    {
        return Err(format!("by its layer_types, it {NOT_A_TRANSFORMER}"));
    }
    let (layers, is_like_gpt2) =
        (fields.number(&["num_hidden_layers", "n_layer", "num_layers"])?, LIKE_GPT2.contains(&kind));
    let experts =
        fields.optional(&["num_experts", "num_local_experts", "n_routed_experts"])?.filter(|experts| *experts > 1);
    let of_experts = |names| experts.map_or(Ok(None), |_| fields.optional(names));
    let expert_ffn = of_experts(&["moe_intermediate_size"])?;
    let (first, every) = (
        of_experts(&["first_k_dense_replace"])?.unwrap_or(0),
        of_experts(&["decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq"])?,
    );
    let listed_dense = fields.0["mlp_only_layers"].as_array().map_or(0, Vec::len) as u64;
    let shared = of_experts(&["n_shared_experts"])?.zip(expert_ffn).map(|(count, width)| count * width);
    let latent = |kv_rank| {
        let (rope_dim, v_dim) = (fields.number(&["qk_rope_head_dim"])?, fields.number(&["v_head_dim"])?);
        Ok::<_, String>(Latent { q_rank: fields.optional(&["q_lora_rank"])?, kv_rank, rope_dim, v_dim })
    };
    let latent = fields.optional(&["kv_lora_rank"])?.map(latent).transpose()?;
    let model = Model {
        layers,
        hidden: fields.number(&["hidden_size", "n_embd", "d_model"])?,
        heads: fields.number(&["num_attention_heads", "n_head"])?,
        vocab: fields.number(&["padded_vocab_size", "vocab_size"]).map_err(|why| why.replace("padded_", ""))?,
        ffn: fields.optional(&["intermediate_size", "n_inner", "ffn_hidden_size", "ffn_dim"])?,
        kv_heads: fields.optional(&["num_key_value_heads", "multi_query_group_num"])?,
        head_dim: fields.optional(&["qk_nope_head_dim", "head_dim", "kv_channels"])?,
        gated_mlp: !is_like_gpt2,
        tied_embeddings: fields.flag(&["tie_word_embeddings"]).unwrap_or(is_like_gpt2 || kind.starts_with("gemma")),
        bias: is_like_gpt2,
        qkv_bias: fields.flag(&["attention_bias", "qkv_bias", "add_qkv_bias"]).unwrap_or(kind.starts_with("qwen2")),
        layer_norm: is_like_gpt2,
        qk_norm: fields.flag(&["use_qk_norm"]).unwrap_or(kind.starts_with("qwen3") || latent.is_some()),
        learned_positions: fields.optional(&["n_positions"])?.filter(|_| kind != "gptj").unwrap_or(0),
        experts,
        top_k: experts.map(|_| fields.number(&["num_experts_per_tok", "moe_topk"])).transpose()?,
        expert_ffn,
        shared_expert_ffn: of_experts(&["shared_expert_intermediate_size"])?.or(shared).unwrap_or(0),
        moe_layers: experts.map(|_| (layers.saturating_sub(first) / every.unwrap_or(1)).saturating_sub(listed_dense)),
        latent,
    };
    Ok(Input { model, ..Input::default() })
}
