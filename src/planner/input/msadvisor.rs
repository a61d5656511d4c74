//! The `train.json` of Huawei's msadvisor. Its formulas are not published, so only its input is matched.

use serde_json::Value;

use super::{Fields, Input};
use crate::planner::{Figures, Hardware, Model};

/// PanGu-α's.
const VOCAB: u64 = 40_000;
const MODEL_NAME: &str = "parallel_optimization_model";

/// The lines stay where they were.
pub fn without_comments(text: &str) -> String {
    let (mut is_quoted, mut is_escaped, mut is_a_comment) = (false, false, false);
    let is_kept = |character: &char| {
        match character {
            '\n' => (is_quoted, is_a_comment) = (false, false),
            '#' if !is_quoted => is_a_comment = true,
            '"' if !is_escaped => is_quoted = !is_quoted,
            _ => {}
        }
        is_escaped = *character == '\\' && !is_escaped;
        !is_a_comment
    };
    text.chars().filter(is_kept).collect()
}

/// `parallel_optimization_model.device=2048`. A name that is not at the top is looked for in the tables below.
fn apply(parameter: &mut Value, setting: &str) -> Result<(), String> {
    let (key, value) =
        setting.split_once('=').ok_or_else(|| format!("-p has `{setting}`; write it like {MODEL_NAME}.device=2048"))?;
    let path = key.trim().trim_start_matches(MODEL_NAME).trim_start_matches('.').replace('.', "/");
    let model = format!("/model_struc_configs/{}", parameter["model_mode"].as_str().unwrap_or_default());
    let places = ["", "/hyperpara", "/profiling_para", &model].map(|table| format!("{table}/{path}"));
    let place = places.into_iter().find(|place| parameter.pointer(place).is_some());
    let old = place
        .and_then(|place| parameter.pointer_mut(&place))
        .ok_or_else(|| format!("-p names {key}, which the file does not have"))?;
    *old = serde_json::from_str(value).unwrap_or_else(|_| value.trim().into());
    Ok(())
}

/// In quotes or not.
fn real(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| number.is_finite())
}

pub fn read(mut json: Value, parameters: &[String]) -> Result<Input, String> {
    let models = json["model_list"].as_array_mut().into_iter().flatten();
    let parameter = models.filter_map(|model| model.pointer_mut("/session_list/0/parameter")).next();
    let parameter = parameter.ok_or("model_list[0].session_list[0].parameter is missing")?;
    let mut settings: Vec<&str> =
        parameters.iter().flat_map(|list| list.split(';')).filter(|it| !it.trim().is_empty()).collect();
    settings.sort_by_key(|setting| !setting.contains("model_mode"));
    settings.into_iter().try_for_each(|setting| apply(parameter, setting))?;

    let (top, hyper, shapes) = (Fields(parameter), Fields(&parameter["hyperpara"]), &parameter["model_struc_configs"]);
    let name = top.text(&["model_mode"]);
    let known =
        || shapes.as_object().into_iter().flat_map(|shapes| shapes.keys().cloned()).collect::<Vec<_>>().join(", ");
    let shape =
        Fields(shapes.get(name).ok_or_else(|| format!("model_mode is `{name}`; model_struc_configs has {}", known()))?);
    let (layers, hidden) = (shape.number(&["num_layers"])?, shape.number(&["embedding_size"])?);
    let by_ratio = || {
        let ratio = shape.find(&["expantion_ratio", "expansion_ratio"]).and_then(|(_, ratio)| real(ratio));
        ratio
            .and_then(|ratio| format!("{:.0}", ratio * hidden as f64).parse().ok())
            .ok_or("expantion_ratio is missing, or no size")
    };
    let experts = shape.optional(&["num_experts"])?.filter(|experts| *experts > 1);
    let capacity = real(&shape.0["capacity_factor"]).and_then(|factor| format!("{:.0}", factor.ceil()).parse().ok());
    let vocab = shape.optional(&["vocab_size"])?;
    let model = Model {
        layers,
        hidden,
        heads: shape.number(&["attention_head"])?,
        vocab: vocab.unwrap_or(VOCAB),
        ffn: Some(shape.optional(&["hidden_size"])?.map_or_else(by_ratio, Ok)?),
        tied_embeddings: true,
        bias: true,
        layer_norm: true,
        experts,
        top_k: experts.map(|_| capacity.ok_or("capacity_factor is missing, or no size")).transpose()?,
        moe_layers: experts.filter(|_| hyper.flag(&["mix_layer"]) == Some(true)).map(|_| layers.div_ceil(2)),
        ..Model::default()
    };

    let figure = |name: &str, value: &Value| match real(value) {
        None if value.is_null() => Ok(None),
        figure => figure
            .filter(|figure| *figure > 0.0)
            .map(Some)
            .ok_or_else(|| format!("{name} is {value:.40}; it must be above 0")),
    };
    let figures = Figures {
        base: Some("Ascend-910".to_owned()),
        memory_gib: figure("hbm", &hyper.0["hbm"])?,
        tflops: figure("CUBE_peak_performance", &hyper.0["CUBE_peak_performance"])?,
        link_gb_per_second: figure("bandwidth", &hyper.0["bandwidth"][1])?,
        network_gb_per_second: figure("bandwidth", &hyper.0["bandwidth"][2])?,
        ..Figures::default()
    };
    let mut hardware = Hardware::of("train.json's devices", &figures)?;
    let share = |name: &str, usual: f64| {
        Ok::<_, String>(figure(name, &parameter["profiling_para"][name])?.map_or(usual, |it| it.clamp(0.01, 1.0)))
    };
    let efficiency = &mut hardware.efficiency;
    efficiency.matmul = share("CUBE_utilization_ratio", efficiency.matmul)?;
    efficiency.link = share("bandwidth_utilization_ratio", efficiency.link)?;
    efficiency.network = efficiency.link;

    let assumed = vocab.is_none().then(|| {
        format!("train.json has no vocabulary, so it is taken as {VOCAB}; add vocab_size to {name} for another")
    });
    Ok(Input {
        model,
        hardware: Some(hardware),
        devices: top.optional(&["device"])?,
        global_batch: top.optional(&["mini_batch_size"])?,
        sequence_length: shape.optional(&["seq_len"])?,
        forbids_sharding: shape.flag(&["optimizer_parallel"]) == Some(false),
        notes: assumed
            .into_iter()
            .chain(["these are trainctl's own predictions, and need not match msadvisor's".to_owned()])
            .collect(),
    })
}
