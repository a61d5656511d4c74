//! Reads the `train.json` of msadvisor, Huawei's parallelism advisor for Ascend.
//!
//! The file gives the model, the hardware and the batch. Only the input format is shared with msadvisor, whose formulas
//! are not published.

use serde_json::Value;

use super::{Fields, ModelFile};
use crate::planner::{Hardware, HardwareSpec, Model};

/// The vocabulary size of PanGu-α, which is assumed because the format has none.
const DEFAULT_VOCAB: u64 = 40_000;
/// The name with which the keys of msadvisor's `-p` overrides begin.
const MODEL_NAME: &str = "parallel_optimization_model";

/// Removes `#` comments from JSON. It keeps the line breaks, so that errors have the right line numbers.
pub fn strip_comments(text: &str) -> String {
    let mut stripped = String::new();
    let mut in_string = false;
    let mut in_comment = false;
    let mut is_escaped = false;
    for character in text.chars() {
        match character {
            '\n' => {
                in_string = false;
                in_comment = false;
            }
            '#' if !in_string => in_comment = true,
            '"' if !is_escaped => in_string = !in_string,
            _ => {}
        }
        is_escaped = character == '\\' && !is_escaped;
        if !in_comment {
            stripped.push(character);
        }
    }
    stripped
}

/// Reads the file, after applying `overrides`. Each of those is a list of `key=value` separated by semicolons.
pub fn read(mut json: Value, overrides: &[String]) -> Result<ModelFile, String> {
    let mut models = json["model_list"].as_array_mut().into_iter().flatten();
    let parameter = models.find_map(|model| model.pointer_mut("/session_list/0/parameter"));
    let parameter = parameter.ok_or("model_list[0].session_list[0].parameter is missing")?;
    let mut settings: Vec<&str> =
        overrides.iter().flat_map(|list| list.split(';')).filter(|setting| !setting.trim().is_empty()).collect();
    // `model_mode` goes first, because it selects the model that the other overrides change.
    settings.sort_by_key(|setting| !setting.contains("model_mode"));
    for setting in settings {
        apply_override(parameter, setting)?;
    }

    let top = Fields(parameter);
    let name = top.text(&["model_mode"]);
    let shapes = &parameter["model_struc_configs"];
    let Some(shape) = shapes.get(name).map(Fields) else {
        let known: Vec<&str> = shapes.as_object().into_iter().flatten().map(|(name, _)| name.as_str()).collect();
        return Err(format!("model_mode is `{name}`; model_struc_configs has {}", known.join(", ")));
    };
    let model = read_model(shape, Fields(&parameter["hyperpara"]))?;
    let hardware = read_hardware(parameter)?;

    let mut notes = Vec::new();
    if shape.optional(&["vocab_size"])?.is_none() {
        notes.push(format!(
            "train.json has no vocabulary, so it is taken as {DEFAULT_VOCAB}; add vocab_size to {name} to change that"
        ));
    }
    notes.push("these are trainctl's own predictions, and need not match msadvisor's".to_owned());
    Ok(ModelFile {
        model,
        hardware: Some(hardware),
        devices: top.optional(&["device"])?,
        global_batch: top.optional(&["mini_batch_size"])?,
        sequence_length: shape.optional(&["seq_len"])?,
        forbids_sharding: shape.flag(&["optimizer_parallel"]) == Some(false),
        notes,
    })
}

/// Applies an override such as `parallel_optimization_model.device=2048`. A key that is not at the top level is looked
/// up in the nested tables.
fn apply_override(parameter: &mut Value, setting: &str) -> Result<(), String> {
    let (key, value) =
        setting.split_once('=').ok_or_else(|| format!("-p has `{setting}`; write it like {MODEL_NAME}.device=2048"))?;
    let path = key.trim().trim_start_matches(MODEL_NAME).trim_start_matches('.').replace('.', "/");
    let model = format!("/model_struc_configs/{}", parameter["model_mode"].as_str().unwrap_or_default());
    for table in ["", "/hyperpara", "/profiling_para", &model] {
        if let Some(old) = parameter.pointer_mut(&format!("{table}/{path}")) {
            *old = serde_json::from_str(value).unwrap_or_else(|_| value.trim().into());
            return Ok(());
        }
    }
    Err(format!("-p names {key}, which the file does not have"))
}

/// Reads one entry of `model_struc_configs`. In this format, `embedding_size` is the hidden size, and `hidden_size` is
/// the width of the MLP.
fn read_model(shape: Fields<'_>, hyperparameters: Fields<'_>) -> Result<Model, String> {
    let layers = shape.number(&["num_layers"])?;
    let hidden = shape.number(&["embedding_size"])?;
    let experts = shape.optional(&["num_experts"])?.filter(|experts| *experts > 1);
    let vocab = shape.optional(&["vocab_size"])?.unwrap_or(DEFAULT_VOCAB);
    let heads = shape.number(&["attention_head"])?;
    let ffn = match shape.optional(&["hidden_size"])? {
        Some(ffn) => ffn,
        None => {
            // The misspelling is msadvisor's own.
            let ratio = shape.find(&["expantion_ratio", "expansion_ratio"]).and_then(|(_, ratio)| as_float(ratio));
            ratio
                .and_then(|ratio| round_to_count(ratio * hidden as f64))
                .ok_or("expantion_ratio is missing, or is not a valid number")?
        }
    };
    let mut model = Model {
        layers,
        hidden,
        heads,
        vocab,
        ffn: Some(ffn),
        tied_embeddings: true,
        bias: true,
        layer_norm: true,
        experts,
        ..Model::default()
    };
    if experts.is_some() {
        // `capacity_factor` is taken as the number of experts that a token uses.
        let top_k = as_float(&shape.0["capacity_factor"]).and_then(|factor| round_to_count(factor.ceil()));
        model.top_k = Some(top_k.ok_or("capacity_factor is missing, or is not a valid number")?);
        // `mix_layer` is taken to mean experts in every other layer.
        if hyperparameters.flag(&["mix_layer"]) == Some(true) {
            model.moe_layers = Some(layers.div_ceil(2));
        }
    }
    Ok(model)
}

/// Reads the devices' figures and efficiencies. What the file leaves out is that of an Ascend 910.
fn read_hardware(parameter: &Value) -> Result<Hardware, String> {
    let hyperparameters = &parameter["hyperpara"];
    let figures = HardwareSpec {
        base: Some("Ascend-910".to_owned()),
        memory_gib: positive_number("hbm", &hyperparameters["hbm"])?,
        tflops: positive_number("CUBE_peak_performance", &hyperparameters["CUBE_peak_performance"])?,
        link_gb_per_second: positive_number("bandwidth", &hyperparameters["bandwidth"][1])?,
        network_gb_per_second: positive_number("bandwidth", &hyperparameters["bandwidth"][2])?,
        ..HardwareSpec::default()
    };
    let mut hardware = Hardware::of("train.json's devices", &figures)?;
    let utilization = |name: &str| positive_number(name, &parameter["profiling_para"][name]);
    if let Some(ratio) = utilization("CUBE_utilization_ratio")? {
        hardware.efficiency.matmul = ratio.clamp(0.01, 1.0);
    }
    if let Some(ratio) = utilization("bandwidth_utilization_ratio")? {
        hardware.efficiency.link = ratio.clamp(0.01, 1.0);
    }
    hardware.efficiency.network = hardware.efficiency.link;
    Ok(hardware)
}

/// Reads a finite number, which may be quoted.
fn as_float(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| number.is_finite())
}

/// Returns `None` if the number is negative or too large.
fn round_to_count(number: f64) -> Option<u64> {
    format!("{number:.0}").parse().ok()
}

/// Reads the optional field `name`, which must be above 0 if it is present.
fn positive_number(name: &str, value: &Value) -> Result<Option<f64>, String> {
    match as_float(value) {
        Some(number) if number > 0.0 => Ok(Some(number)),
        None if value.is_null() => Ok(None),
        _ => Err(format!("{name} is {value:.40}; it must be above 0")),
    }
}
