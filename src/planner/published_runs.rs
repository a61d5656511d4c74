//! Reads a CSV of published training runs, such as `tests/data/published_runs.csv`, and predicts their figures.
//!
//! Each row describes a run and gives one measurement of it, named in the `metric` column. The calibration and
//! `scripts/plan-accuracy` compare those measurements with the predictions.

use std::collections::HashMap;

use super::memory::{FUSED_LOGIT_BYTES, RESERVED_PER_ALLOCATED};
use super::model::ForwardFlops;
use super::search::by_step_time;
use super::{GIB, Hardware, Kernels, Layout, Model, Recompute, SoftwareStack, Workload};

/// From this month on, written as `YYYYMM`, torchtitan compiles the loss together with the model.
const TORCHTITAN_COMPILES_LOSS_SINCE: u32 = 202_504;

/// One row of the CSV, by column name.
pub struct PublishedRun(HashMap<String, String>);

pub fn read(text: &str) -> Result<Vec<PublishedRun>, String> {
    let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_reader(text.as_bytes());
    reader.deserialize().map(|row| row.map(PublishedRun).map_err(|error| error.to_string())).collect()
}

impl PublishedRun {
    /// Returns a column's text, which is empty if the column is missing.
    pub fn text(&self, column: &str) -> &str {
        self.0.get(column).map_or("", String::as_str)
    }

    fn optional_number(&self, column: &str) -> Result<Option<u64>, String> {
        let text = self.text(column);
        if text.is_empty() {
            return Ok(None);
        }
        text.parse().map(Some).map_err(|_| format!("{column} is `{text}`; it must be a whole number"))
    }

    fn number(&self, column: &str) -> Result<u64, String> {
        self.optional_number(column)?.ok_or_else(|| format!("{column} is missing"))
    }

    /// Returns the month of a torchtitan benchmark, which its file name gives as `YYYYMM`.
    fn month(&self) -> Option<u32> {
        let file = self.text("source_url").rsplit('/').next()?;
        file.split(['_', '.']).find(|word| word.len() == 6 && word.starts_with("20"))?.parse().ok()
    }

    /// Infers the behavior of the software from the `framework` column, and from certain phrases in the `note` column.
    fn stack(&self) -> SoftwareStack {
        let framework = self.text("framework").to_lowercase();
        let note = self.text("note").to_lowercase();
        let overlaps = !note.contains("no tp overlap");
        let mut stack = SoftwareStack {
            cp_all_to_all: note.contains("all-to-all"),
            overlaps_communication: overlaps,
            overlaps_tp: overlaps,
            ..SoftwareStack::default()
        };
        if framework.contains("titan") {
            let is_eager = note.contains("eager");
            stack.kernels = if is_eager { Kernels::Eager } else { Kernels::Compiled };
            stack.overlaps_tp = note.contains("async tp");
            // The logits, and in fp32 their copy, their log-softmax and its gradient.
            stack.bytes_per_logit = if is_eager { 16.0 } else { 14.0 };
            stack.compiles_loss = !is_eager && self.month() >= Some(TORCHTITAN_COMPILES_LOSS_SINCE);
        } else if ["2019", "2020", "2021", "2022"].iter().any(|year| framework.contains(year)) {
            stack.kernels = Kernels::Classic;
            stack.overlaps_communication = false;
            stack.overlaps_tp = false;
        } else if note.contains("fused cross entropy") {
            stack.bytes_per_logit = FUSED_LOGIT_BYTES;
        }
        stack
    }

    pub(super) fn workload(&self) -> Result<Workload, String> {
        let experts = self.optional_number("experts")?.filter(|experts| *experts > 1);
        let if_moe = |column| self.optional_number(column).map(|number| experts.and(number));
        let model = Model {
            layers: self.number("layers")?,
            hidden: self.number("hidden")?,
            heads: self.number("heads")?,
            vocab: self.number("vocab")?,
            ffn: self.optional_number("ffn")?,
            kv_heads: self.optional_number("kv_heads")?,
            head_dim: self.optional_number("head_dim")?,
            gated_mlp: self.text("gated_mlp") == "1",
            tied_embeddings: self.text("tied_embeddings") == "1",
            experts,
            top_k: if_moe("top_k")?,
            expert_ffn: if_moe("expert_ffn")?,
            ..Model::default()
        };
        let hardware = self.text("hardware").to_uppercase();
        // The first preset whose parts all occur in the text is taken, so the more specific names come first.
        let presets =
            ["H100-96GB", "A100-40GB", "H200", "H100", "A100", "B200", "Ascend-910B", "Ascend-910", "MTT-S5000"];
        let preset =
            presets.into_iter().find(|name| name.split('-').all(|part| hardware.contains(&part.to_uppercase())));
        let workload = Workload {
            model,
            hardware: Hardware::preset(preset.unwrap_or(&hardware))?,
            devices: self.number("gpus")?,
            global_batch: self.number("global_batch")?,
            sequence_length: self.number("seq")?,
            fp8: self.text("precision").contains("fp8"),
            stack: self.stack(),
        };
        workload.check()?;
        Ok(workload)
    }

    /// Returns the run's layout. If its micro-batch or `vpp` was not published, the fastest value that fits is assumed.
    pub(super) fn layout(&self, workload: &Workload) -> Result<Layout, String> {
        let mut given = Layout::default();
        let same_names = ["tp", "pp", "vpp", "cp", "ep", "micro_batch", "recompute"].map(|key| (key, key));
        let other_names = [("sharding", "dp_sharding"), ("sequence_parallel", "seq_parallel")];
        for (key, column) in same_names.into_iter().chain(other_names) {
            if !self.text(column).is_empty() {
                given.set(key, self.text(column))?;
            }
        }
        let is_torchtitan = matches!(workload.stack.kernels, Kernels::Compiled | Kernels::Eager);
        if is_torchtitan && self.text("micro_batch").is_empty() && given.pp > 1 {
            // torchtitan's default is one micro-batch for each stage.
            let micro_batch = (workload.global_batch / workload.data_parallel(&given) / given.pp).max(1);
            return Ok(Layout { micro_batch, ..given });
        }

        let choices =
            |column: &str, given: u64, max: u64| if self.text(column).is_empty() { 1..=max } else { given..=given };
        let mut estimates = Vec::new();
        for micro_batch in choices("micro_batch", given.micro_batch, 8) {
            for vpp in choices("vpp", given.vpp, 32) {
                let layout = Layout { vpp, micro_batch, ..given };
                if workload.accepts(&layout) {
                    estimates.push(workload.estimate(&layout));
                }
            }
        }
        let fastest = estimates.into_iter().filter(|estimate| estimate.fits).min_by(by_step_time);
        Ok(fastest.map_or(given, |estimate| estimate.layout))
    }

    /// Predicts the row's metric, in the row's unit.
    pub fn predict(&self) -> Result<f64, String> {
        let workload = self.workload()?;
        self.predict_for(&workload, &self.layout(&workload)?)
    }

    /// Like [`Self::predict`], for a workload whose efficiency constants the calibration may have changed.
    pub(super) fn predict_for(&self, workload: &Workload, layout: &Layout) -> Result<f64, String> {
        let estimate = workload.estimate(layout);
        let tokens_per_device = estimate.tokens_per_second / workload.devices as f64;
        let ForwardFlops { matrices, attention, logits } = workload.model.flops_per_token(workload.sequence_length);
        // Bridge's own figures leave out the half of attention that is masked.
        let attention = if self.text("framework").contains("Bridge") { attention / 2.0 } else { attention };
        // Model FLOPs are three forward passes, since a backward pass costs two. Hardware FLOPs add the recomputation.
        let tflops = |recomputed: f64| tokens_per_device * (3.0 * (matrices + attention + logits) + recomputed) / 1e12;
        let recomputed = match layout.recompute {
            Recompute::Full => matrices + attention,
            Recompute::Selective => attention,
            _ => 0.0,
        };
        let value = match self.text("metric") {
            "iteration_time" => estimate.step_seconds.total,
            "tokens_per_s_per_gpu" => tokens_per_device,
            "tokens_per_s" => estimate.tokens_per_second,
            "model_tflops_per_gpu" => tflops(0.0),
            "hardware_tflops_per_gpu" => tflops(recomputed),
            "mfu" => tflops(0.0) / workload.hardware.tflops,
            "peak_allocated_memory" => estimate.memory_bytes.allocated(),
            "peak_reserved_memory" => estimate.memory_bytes.allocated() * RESERVED_PER_ALLOCATED,
            "activation_memory_first_stage" => workload.activation_bytes(layout, &workload.end_stages(layout)[0]),
            other => return Err(format!("the metric `{other}` is not known")),
        };
        let unit = match self.text("unit") {
            "GiB" => GIB,
            "MiB" => GIB / 1024.0,
            "GB" => 1e9,
            "ms" => 1e-3,
            "%" => 1e-2,
            _ => 1.0,
        };
        Ok(value / unit)
    }
}
