//! How a job is divided among its devices, and Megatron's rules for that.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use super::{Workload, within};

/// Megatron's FSDP shards nothing until it is given a strategy, and it saves in one format alone, which Bridge 0.2 cannot
/// write in the background.
const FSDP_OVERRIDES: [&str; 4] = [
    "ddp.use_megatron_fsdp=true",
    "ddp.data_parallel_sharding_strategy=optim_grads_params",
    "checkpoint.ckpt_format=fsdp_dtensor",
    "checkpoint.async_save=false",
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Layout {
    pub tp: u64,
    pub pp: u64,
    /// Chunks of layers in each stage.
    pub vpp: u64,
    pub cp: u64,
    pub ep: u64,
    pub micro_batch: u64,
    pub sequence_parallel: bool,
    pub recompute: Recompute,
    pub sharding: Sharding,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Recompute {
    None,
    /// The attention scores, which flash attention never keeps anyway.
    Selective,
    Mlp,
    /// torchtitan's: all but attention and every other matrix product.
    SelectiveOp,
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Sharding {
    None,
    Optimizer,
    Fsdp,
}

/// What a broken rule is about.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Shape,
    Layers,
    Batch,
}

impl Default for Layout {
    fn default() -> Self {
        let (recompute, sharding) = (Recompute::None, Sharding::Optimizer);
        Self { tp: 1, pp: 1, vpp: 1, cp: 1, ep: 1, micro_batch: 1, sequence_parallel: true, recompute, sharding }
    }
}

impl Layout {
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let wrong = |choices: &str| format!("{key} is `{value}`; it must be {choices}");
        let count = || within(key, value.parse().map_err(|_| wrong("a whole number"))?, 1 << 20);
        match (key, value.to_lowercase().as_str()) {
            ("tp", _) => self.tp = count()?,
            ("pp", _) => self.pp = count()?,
            ("vpp", _) => self.vpp = count()?,
            ("cp", _) => self.cp = count()?,
            ("ep", _) => self.ep = count()?,
            ("micro_batch" | "mbs", _) => self.micro_batch = count()?,
            ("sequence_parallel", "true" | "1") => self.sequence_parallel = true,
            ("sequence_parallel", "false" | "0") => self.sequence_parallel = false,
            ("sequence_parallel", _) => return Err(wrong("true or false")),
            ("recompute", "none") => self.recompute = Recompute::None,
            ("recompute", "selective") => self.recompute = Recompute::Selective,
            ("recompute", "mlp") => self.recompute = Recompute::Mlp,
            ("recompute", "selective_op") => self.recompute = Recompute::SelectiveOp,
            ("recompute", "full") => self.recompute = Recompute::Full,
            ("recompute", _) => return Err(wrong("none, selective, mlp or full")),
            ("sharding", "none") => self.sharding = Sharding::None,
            ("sharding", "optimizer") => self.sharding = Sharding::Optimizer,
            ("sharding", "fsdp") => self.sharding = Sharding::Fsdp,
            ("sharding", _) => return Err(wrong("none, optimizer or fsdp")),
            _ => {
                return Err(format!(
                    "a layout has no `{key}`; use tp, pp, vpp, cp, ep, micro_batch, recompute, sharding and sequence_parallel"
                ));
            }
        }
        Ok(())
    }

    /// For its recomputation and its sharding.
    pub fn words(&self) -> [String; 2] {
        [format!("{:?}", self.recompute).replace("Op", "_op"), format!("{:?}", self.sharding)]
            .map(|word| word.to_lowercase())
    }

    /// What norms and residuals are divided by.
    pub(super) fn sequence_split(&self) -> f64 {
        if self.sequence_parallel { self.tp as f64 } else { 1.0 }
    }
}

impl FromStr for Layout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut layout = Self::default();
        for pair in text.split([',', ' ']).filter(|pair| !pair.is_empty()) {
            let (key, value) =
                pair.split_once('=').ok_or_else(|| format!("`{pair}` has no value; write a layout like tp=2,pp=4"))?;
            layout.set(key, value)?;
        }
        Ok(layout)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tp, pp, vpp, cp, ep, micro_batch, .. } = self;
        let [recompute, sharding] = self.words();
        write!(
            f,
            "tp={tp},pp={pp},vpp={vpp},cp={cp},ep={ep},micro_batch={micro_batch},recompute={recompute},sharding={sharding}"
        )?;
        f.write_str(if self.sequence_parallel { "" } else { ",sequence_parallel=false" })
    }
}

impl Workload {
    /// How many of the loss and the embedding count as a layer, so that the chunks are equal.
    pub(super) fn ends_as_layers(&self, layout: &Layout) -> Option<u64> {
        let chunks = layout.pp * layout.vpp;
        (0..=2).find(|ends| {
            (self.model.layers + ends).is_multiple_of(chunks) && (*ends == 0 || self.model.layers > chunks)
        })
    }

    /// Each rule's verdict and words, which are made only when they are asked for.
    fn judge(&self, layout: &Layout, mut broken: impl FnMut(Rule, fmt::Arguments<'_>)) {
        let Layout { tp, pp, vpp, cp, ep, micro_batch, .. } = *layout;
        let Self { model, devices, global_batch, sequence_length, .. } = self;
        let (dp, count, experts) = (self.data_parallel(layout), self.micro_batches(layout), model.experts.unwrap_or(1));
        macro_rules! require {
            ($rule:ident, $holds:expr, $($words:tt)*) => {
                if !$holds { broken(Rule::$rule, format_args!($($words)*)) }
            };
        }
        require!(
            Shape,
            devices.is_multiple_of(tp * pp * cp),
            "tp × pp × cp is {}, which does not divide {devices} devices",
            tp * pp * cp
        );
        require!(Shape, model.heads.is_multiple_of(tp), "tp={tp} does not divide {} heads", model.heads);
        let kv_heads = model.kv_heads();
        require!(
            Shape,
            kv_heads.is_multiple_of(tp) || tp.is_multiple_of(kv_heads),
            "tp={tp} does not divide {kv_heads} kv_heads"
        );
        require!(
            Shape,
            model.moe_share() == 1.0 || model.ffn().is_multiple_of(tp),
            "tp={tp} does not divide an ffn of {}",
            model.ffn()
        );
        let pieces = if cp > 1 { 2 * cp } else { 1 };
        require!(
            Shape,
            sequence_length.is_multiple_of(pieces),
            "2 × cp is {pieces}, which does not divide a sequence_length of {sequence_length}"
        );
        let splits = !layout.sequence_parallel || (sequence_length / cp).is_multiple_of(tp);
        require!(Shape, splits, "tp × cp is {}, which does not divide a sequence_length of {sequence_length}", tp * cp);
        require!(Shape, experts.is_multiple_of(ep), "ep={ep} does not divide {} experts", model.experts.unwrap_or(0));
        require!(
            Shape,
            ep == 1 || devices.is_multiple_of(ep * pp),
            "ep × pp is {}, which does not divide {devices} devices",
            ep * pp
        );
        require!(
            Shape,
            experts == 1 || tp == 1 || layout.sequence_parallel,
            "experts with tp={tp} need sequence_parallel"
        );
        require!(Layers, vpp == 1 || pp > 1, "vpp={vpp} needs pp above 1");
        require!(
            Layers,
            self.ends_as_layers(layout).is_some(),
            "pp × vpp is {}, which does not divide {} layers",
            pp * vpp,
            model.layers
        );
        let whole = global_batch.is_multiple_of(micro_batch * dp);
        require!(
            Batch,
            whole,
            "micro_batch × dp is {micro_batch} × {dp}, which does not divide a global_batch of {global_batch}"
        );
        require!(
            Batch,
            vpp == 1 || count.is_multiple_of(pp),
            "with vpp, pp={pp} must divide the {count} micro-batches of a step"
        );
    }

    pub fn broken_rules(&self, layout: &Layout) -> Vec<(Rule, String)> {
        let mut broken = Vec::new();
        self.judge(layout, |rule, words| broken.push((rule, words.to_string())));
        broken
    }

    pub(super) fn divides(&self, layout: &Layout) -> bool {
        let mut divides = true;
        self.judge(layout, |_, _| divides = false);
        divides
    }

    /// For Megatron-Bridge's command line. Each is given, so that nothing of the recipe's own layout stays.
    pub fn overrides(&self, layout: &Layout) -> Vec<String> {
        let has_experts = self.model.experts.is_some();
        let modules =
            ["[mlp]", "[mlp,moe]", "[moe]"][usize::from(has_experts) + usize::from(self.model.moe_share() == 1.0)];
        let [granularity, method, layers, modules] = match layout.recompute {
            Recompute::None => ["null"; 4],
            Recompute::Selective => ["selective", "null", "null", "[core_attn]"],
            Recompute::Mlp | Recompute::SelectiveOp => ["selective", "null", "null", modules],
            Recompute::Full => ["full", "uniform", "1", "null"],
        };
        let (ends, is_split) = (self.ends_as_layers(layout).unwrap_or(0), layout.tp > 1 && layout.sequence_parallel);
        let is_sharded = layout.sharding != Sharding::None;
        let settings: [(&str, &dyn fmt::Display); 20] = [
            ("model.tensor_model_parallel_size", &layout.tp),
            ("model.pipeline_model_parallel_size", &layout.pp),
            ("model.virtual_pipeline_model_parallel_size", if layout.vpp > 1 { &layout.vpp } else { &"null" }),
            ("model.context_parallel_size", &layout.cp),
            ("model.expert_model_parallel_size", &layout.ep),
            ("model.expert_tensor_parallel_size", if has_experts { &1 } else { &"null" }),
            ("model.sequence_parallel", &is_split),
            ("model.tp_comm_overlap", &(is_split && self.stack.overlaps_tp)),
            ("model.account_for_loss_in_pipeline_split", &(ends >= 1)),
            ("model.account_for_embedding_in_pipeline_split", &(ends == 2)),
            ("model.recompute_granularity", &granularity),
            ("model.recompute_method", &method),
            ("model.recompute_num_layers", &layers),
            ("model.recompute_modules", &modules),
            ("train.micro_batch_size", &layout.micro_batch),
            ("train.global_batch_size", &self.global_batch),
            ("optimizer.use_distributed_optimizer", &is_sharded),
            ("ddp.use_distributed_optimizer", &is_sharded),
            ("ddp.overlap_grad_reduce", &self.stack.overlaps),
            ("ddp.overlap_param_gather", &(is_sharded && self.stack.overlaps)),
        ];
        let fsdp = FSDP_OVERRIDES.into_iter().filter(|_| layout.sharding == Sharding::Fsdp).map(str::to_owned);
        settings.into_iter().map(|(key, value)| format!("{key}={value}")).chain(fsdp).collect()
    }
}
