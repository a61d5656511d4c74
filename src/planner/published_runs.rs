//! Published runs, one figure to a row, as in `tests/data/published_runs.csv`.

use std::collections::HashMap;

use super::memory::{FUSED_LOGIT_BYTES, RESERVED};
use super::{GIB, Hardware, Kernels, Layout, Model, Recompute, Stack, Workload};

/// Since this month torchtitan compiles the loss with the model.
const TORCHTITAN_COMPILES_ITS_LOSS: u32 = 202_504;

pub struct Row(HashMap<String, String>);

pub fn read(text: &str) -> Result<Vec<Row>, String> {
    let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_reader(text.as_bytes());
    reader.deserialize().map(|row| row.map(Row).map_err(|error| error.to_string())).collect()
}

impl Row {
    pub fn text(&self, column: &str) -> &str {
        self.0.get(column).map_or("", String::as_str)
    }

    fn optional(&self, column: &str) -> Result<Option<u64>, String> {
        let text = Some(self.text(column)).filter(|text| !text.is_empty());
        text.map(|text| text.parse().map_err(|_| format!("{column} is `{text}`; it must be a whole number")))
            .transpose()
    }

    fn number(&self, column: &str) -> Result<u64, String> {
        self.optional(column)?.ok_or_else(|| format!("{column} is missing"))
    }

    /// As `YYYYMM`, which is how torchtitan dates the file of each benchmark.
    fn month(&self) -> Option<u32> {
        let file = self.text("source_url").rsplit('/').next()?;
        file.split(['_', '.']).find(|word| word.len() == 6 && word.starts_with("20"))?.parse().ok()
    }

    /// Of the note, only the words that say how the software was set up are read.
    fn stack(&self) -> Stack {
        let (framework, note) = (self.text("framework").to_lowercase(), self.text("note").to_lowercase());
        let overlaps = !note.contains("no tp overlap");
        let usual =
            Stack { all_to_all: note.contains("all-to-all"), overlaps, overlaps_tp: overlaps, ..Stack::default() };
        if framework.contains("titan") {
            let kernels = if note.contains("eager") { Kernels::Eager } else { Kernels::Compiled };
            Stack {
                kernels,
                overlaps_tp: note.contains("async tp"),
                // The logits, and in fp32 their copy, their log-softmax and its gradient.
                bytes_per_logit: if kernels == Kernels::Eager { 16.0 } else { 14.0 },
                compiles_the_loss: kernels == Kernels::Compiled && self.month() >= Some(TORCHTITAN_COMPILES_ITS_LOSS),
                ..usual
            }
        } else if ["2019", "2020", "2021", "2022"].iter().any(|year| framework.contains(year)) {
            Stack { kernels: Kernels::Classic, overlaps: false, overlaps_tp: false, ..usual }
        } else {
            Stack {
                bytes_per_logit: if note.contains("fused cross entropy") {
                    FUSED_LOGIT_BYTES
                } else {
                    usual.bytes_per_logit
                },
                ..usual
            }
        }
    }

    pub(super) fn job(&self) -> Result<Workload, String> {
        let experts = self.optional("experts")?.filter(|experts| *experts > 1);
        let of_experts = |column| self.optional(column).map(|number| experts.and(number));
        let model = Model {
            layers: self.number("layers")?,
            hidden: self.number("hidden")?,
            heads: self.number("heads")?,
            vocab: self.number("vocab")?,
            ffn: self.optional("ffn")?,
            kv_heads: self.optional("kv_heads")?,
            head_dim: self.optional("head_dim")?,
            gated_mlp: self.text("gated_mlp") == "1",
            tied_embeddings: self.text("tied_embeddings") == "1",
            experts,
            top_k: of_experts("top_k")?,
            expert_ffn: of_experts("expert_ffn")?,
            ..Model::default()
        };
        let hardware = self.text("hardware").to_uppercase();
        let presets =
            ["H100-96GB", "A100-40GB", "H200", "H100", "A100", "B200", "Ascend-910B", "Ascend-910", "MTT-S5000"];
        let preset =
            presets.into_iter().find(|name| name.split('-').all(|part| hardware.contains(&part.to_uppercase())));
        let job = Workload {
            model,
            hardware: Hardware::preset(preset.unwrap_or(&hardware))?,
            devices: self.number("gpus")?,
            global_batch: self.number("global_batch")?,
            sequence_length: self.number("seq")?,
            fp8: self.text("precision").contains("fp8"),
            stack: self.stack(),
        };
        job.check().map(|()| job)
    }

    /// What was not published is taken to have been chosen well.
    pub(super) fn layout(&self, job: &Workload) -> Result<Layout, String> {
        let mut given = Layout::default();
        let renamed = [("sharding", "dp_sharding"), ("sequence_parallel", "seq_parallel")];
        let columns = ["tp", "pp", "vpp", "cp", "ep", "micro_batch", "recompute"]
            .map(|key| (key, key))
            .into_iter()
            .chain(renamed);
        columns
            .filter(|(_, column)| !self.text(column).is_empty())
            .try_for_each(|(key, column)| given.set(key, self.text(column)))?;
        // torchtitan's default is one micro-batch for each stage.
        if matches!(job.stack.kernels, Kernels::Compiled | Kernels::Eager)
            && self.text("micro_batch").is_empty()
            && given.pp > 1
        {
            return Ok(Layout {
                micro_batch: (job.global_batch / job.data_parallel(&given) / given.pp).max(1),
                ..given
            });
        }
        let choices =
            |column: &str, given: u64, most: u64| if self.text(column).is_empty() { 1..=most } else { given..=given };
        let with_chunks =
            |micro_batch| choices("vpp", given.vpp, 32).map(move |vpp| Layout { vpp, micro_batch, ..given });
        let layouts = choices("micro_batch", given.micro_batch, 8).flat_map(with_chunks).filter(|it| job.divides(it));
        let fitting = layouts.map(|layout| job.estimate(&layout)).filter(|it| it.fits);
        Ok(fitting.min_by(super::search::quickest).map_or(given, |best| best.layout))
    }

    pub fn predict(&self) -> Result<f64, String> {
        let job = self.job()?;
        self.predict_for(&job, &self.layout(&job)?)
    }

    pub(super) fn predict_for(&self, job: &Workload, layout: &Layout) -> Result<f64, String> {
        let estimate = job.estimate(layout);
        let (per_device, memory) = (estimate.tokens_per_second / job.devices as f64, estimate.memory_bytes);
        let [matrices, attention, logits] = job.model.flops_per_token(job.sequence_length);
        // Bridge leaves out the half of attention that is masked.
        let attention = if self.text("framework").contains("Bridge") { attention / 2.0 } else { attention };
        let tflops = |again: f64| per_device * (3.0 * (matrices + attention + logits) + again) / 1e12;
        let again = match layout.recompute {
            Recompute::Full => matrices + attention,
            Recompute::Selective => attention,
            _ => 0.0,
        };
        let value = match self.text("metric") {
            "iteration_time" => estimate.step_seconds.total,
            "tokens_per_s_per_gpu" => per_device,
            "tokens_per_s" => estimate.tokens_per_second,
            "model_tflops_per_gpu" => tflops(0.0),
            "hardware_tflops_per_gpu" => tflops(again),
            "mfu" => tflops(0.0) / job.hardware.tflops,
            "peak_allocated_memory" => memory.allocated(),
            "peak_reserved_memory" => memory.allocated() * RESERVED,
            "activation_memory_first_stage" => job.activations(layout, &job.stages(layout)[0], true),
            other => return Err(format!("the metric `{other}` is not known")),
        };
        let units = [("GiB", GIB), ("MiB", GIB / 1024.0), ("GB", 1e9), ("ms", 1e-3), ("%", 1e-2)];
        Ok(value / units.into_iter().find(|(unit, _)| *unit == self.text("unit")).map_or(1.0, |(_, size)| size))
    }
}
