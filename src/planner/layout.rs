//! Defines how a job is divided among its devices, and the text form of that, such as `tp=2,pp=4`.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use super::check_range;

/// The parallelism settings of a job. The data parallel size follows from these and the number of devices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Layout {
    /// The tensor parallel size.
    pub tp: u64,
    /// The pipeline parallel size, which is the number of stages.
    pub pp: u64,
    /// The virtual pipeline size, which is the number of chunks of layers in each stage.
    pub vpp: u64,
    /// The context parallel size.
    pub cp: u64,
    /// The expert parallel size.
    pub ep: u64,
    /// The number of sequences in a micro-batch.
    pub micro_batch: u64,
    /// The tensor-parallel ranks also divide the activations of the norms and residuals.
    pub sequence_parallel: bool,
    pub recompute: Recompute,
    pub sharding: Sharding,
}

/// Which activations are recomputed in the backward pass instead of being stored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Recompute {
    None,
    /// The attention scores. This changes nothing with flash attention, which never stores them.
    Selective,
    /// The MLP or the experts of each layer.
    Mlp,
    /// torchtitan's mode, which stores only the results of attention and of every second matrix product.
    SelectiveOp,
    /// Everything but the input of each layer.
    Full,
}

/// What the data-parallel replicas divide among them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Sharding {
    None,
    /// The optimizer state, as Megatron's distributed optimizer does.
    Optimizer,
    /// The weights, the gradients and the optimizer state.
    Fsdp,
}

impl Recompute {
    /// The name that `--layout` uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Selective => "selective",
            Self::Mlp => "mlp",
            Self::SelectiveOp => "selective_op",
            Self::Full => "full",
        }
    }
}

impl Sharding {
    /// The name that `--layout` uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Optimizer => "optimizer",
            Self::Fsdp => "fsdp",
        }
    }
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            tp: 1,
            pp: 1,
            vpp: 1,
            cp: 1,
            ep: 1,
            micro_batch: 1,
            sequence_parallel: true,
            recompute: Recompute::None,
            sharding: Sharding::Optimizer,
        }
    }
}

impl Layout {
    /// Changes one setting, given as in `--layout key=value`.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let wrong = |choices: &str| format!("{key} is `{value}`; it must be {choices}");
        let count = || check_range(key, value.parse().map_err(|_| wrong("a whole number"))?, 1 << 20);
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
                    "a layout has no `{key}`; use tp, pp, vpp, cp, ep, micro_batch, recompute, sharding and \
                     sequence_parallel"
                ));
            }
        }
        Ok(())
    }

    /// The number of ranks that divide the activations of the norms and residuals.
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
        let recompute = self.recompute.name();
        let sharding = self.sharding.name();
        write!(
            f,
            "tp={tp},pp={pp},vpp={vpp},cp={cp},ep={ep},micro_batch={micro_batch},recompute={recompute},sharding={sharding}"
        )?;
        f.write_str(if self.sequence_parallel { "" } else { ",sequence_parallel=false" })
    }
}
