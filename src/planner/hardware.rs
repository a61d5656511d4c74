//! Devices by their makers' figures, and how much of those a training run gets. `docs/guides/planning.md` has the sources.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize)]
pub struct Hardware {
    pub name: String,
    /// What a process can have.
    pub memory_gib: f64,
    /// Dense, in bf16. FP8 has twice that.
    pub tflops: f64,
    pub has_fp8: bool,
    /// Transformer Engine can hide its tensor-parallel traffic there.
    #[serde(skip)]
    pub is_nvidias: bool,
    pub memory_gb_per_second: f64,
    /// To the rest of its node, one way.
    pub link_gb_per_second: f64,
    /// To other nodes, one way, for each device.
    pub network_gb_per_second: f64,
    pub devices_per_node: u64,
    #[serde(skip)]
    pub(super) generation: Option<Generation>,
    #[serde(skip)]
    pub(super) efficiency: Efficiency,
}

/// The user's own. With `base`, what is left out comes from that preset.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Figures {
    pub base: Option<String>,
    pub memory_gib: Option<f64>,
    pub tflops: Option<f64>,
    pub has_fp8: Option<bool>,
    pub memory_gb_per_second: Option<f64>,
    pub link_gb_per_second: Option<f64>,
    pub network_gb_per_second: Option<f64>,
    pub devices_per_node: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Generation {
    Ampere,
    Hopper,
    Blackwell,
}

/// Shares of the peak, but for the last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Efficiency {
    pub matmul: f64,
    /// Of twice the speed in bf16, which draws more power for its work.
    pub fp8: f64,
    pub attention: f64,
    pub memory: f64,
    pub link: f64,
    pub network: f64,
    /// What launching one layer's forward pass costs, in milliseconds.
    pub launch: f64,
}

/// Mean errors in percent, on published runs that were left out of the calibration.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Error {
    pub step_time: Option<f64>,
    pub memory: Option<f64>,
}

impl Efficiency {
    /// Where a calibration begins, and all that there is for hardware with no measurements.
    pub const USUAL: Self = Self::of([0.75, 0.9, 0.55, 0.8, 0.7, 0.7, 0.15]);

    pub const fn of([matmul, fp8, attention, memory, link, network, launch]: [f64; 7]) -> Self {
        Self { matmul, fp8, attention, memory, link, network, launch }
    }
}

impl Generation {
    /// `calibration.rs` makes these, and fails when they are out of date.
    pub fn efficiency(self) -> Efficiency {
        Efficiency::of(match self {
            Self::Ampere => [0.883, 0.9, 0.55, 0.788, 0.744, 0.699, 0.15],
            Self::Hopper => [0.639, 1.259, 0.417, 0.877, 0.794, 0.726, 0.157],
            Self::Blackwell => [0.504, 1.5, 0.38, 0.769, 0.621, 0.906, 0.183],
        })
    }
}

/// Name, generation, GiB, TFLOP/s, and GB/s of the memory, the link and the network.
const PRESETS: [(&str, Option<Generation>, [f64; 5]); 9] = [
    ("H200", Some(Generation::Hopper), [139.8, 989.0, 4800.0, 450.0, 50.0]),
    ("H100", Some(Generation::Hopper), [79.2, 989.0, 3350.0, 450.0, 50.0]),
    ("H100-96GB", Some(Generation::Hopper), [95.0, 835.0, 2400.0, 450.0, 50.0]),
    ("A100", Some(Generation::Ampere), [79.2, 312.0, 2039.0, 300.0, 25.0]),
    ("A100-40GB", Some(Generation::Ampere), [39.5, 312.0, 1555.0, 300.0, 25.0]),
    ("B200", Some(Generation::Blackwell), [178.4, 2250.0, 7700.0, 900.0, 50.0]),
    ("Ascend-910", None, [30.0, 256.0, 1200.0, 90.0, 12.5]),
    ("Ascend-910B", None, [60.5, 313.0, 1600.0, 196.0, 25.0]),
    ("MTT-S5000", None, [79.0, 500.0, 1600.0, 392.0, 50.0]),
];

impl Hardware {
    pub fn preset(name: &str) -> Result<Self, String> {
        let plain = |name: &str| name.to_lowercase().replace([' ', '-', '_'], "");
        let found = PRESETS.into_iter().find(|(known, ..)| plain(known) == plain(name));
        let names = || PRESETS.map(|(name, ..)| name).join(", ");
        let (name, generation, [memory_gib, tflops, memory, link, network]) = found.ok_or_else(|| {
            format!("there is no hardware `{name}`; choose among {}, or name a file of figures", names())
        })?;
        Ok(Self {
            name: name.to_owned(),
            memory_gib,
            tflops,
            is_nvidias: generation.is_some(),
            has_fp8: !name.starts_with('A'),
            memory_gb_per_second: memory,
            link_gb_per_second: link,
            network_gb_per_second: network,
            devices_per_node: 8,
            generation,
            efficiency: generation.map_or(Efficiency::USUAL, Generation::efficiency),
        })
    }

    pub fn of(name: &str, figures: &Figures) -> Result<Self, String> {
        let base = figures.base.as_deref().map(Self::preset).transpose()?;
        let figure = |field: &str, given: Option<f64>, usual: fn(&Self) -> f64| match given.or(base.as_ref().map(usual))
        {
            Some(figure) if (1e-3..1e9).contains(&figure) => Ok(figure),
            Some(figure) => Err(format!("{field} is {figure}; it must be from 0.001 to a billion")),
            None => Err(format!("{field} is missing; give it, or a preset as `base`")),
        };
        Ok(Self {
            name: name.to_owned(),
            memory_gib: figure("memory_gib", figures.memory_gib, |base| base.memory_gib)?,
            tflops: figure("tflops", figures.tflops, |base| base.tflops)?,
            is_nvidias: base.as_ref().is_some_and(|base| base.is_nvidias),
            has_fp8: figures.has_fp8.unwrap_or(base.as_ref().is_some_and(|base| base.has_fp8)),
            memory_gb_per_second: figure("memory_gb_per_second", figures.memory_gb_per_second, |base| {
                base.memory_gb_per_second
            })?,
            link_gb_per_second: figure("link_gb_per_second", figures.link_gb_per_second, |base| {
                base.link_gb_per_second
            })?,
            network_gb_per_second: figure("network_gb_per_second", figures.network_gb_per_second, |base| {
                base.network_gb_per_second
            })?,
            devices_per_node: super::within("devices_per_node", figures.devices_per_node.unwrap_or(8), 1 << 20)?,
            generation: None,
            efficiency: base.map_or(Efficiency::USUAL, |base| base.efficiency),
        })
    }

    /// `None` where no published run bears on it.
    pub fn error(&self, has_experts: bool) -> Option<Error> {
        let (dense, with_experts, memory) = match self.generation? {
            Generation::Ampere => (5.0, None, None),
            Generation::Hopper => (7.0, Some(17.0), Some(5.0)),
            Generation::Blackwell => (13.0, Some(22.0), Some(1.0)),
        };
        Some(Error {
            step_time: if has_experts { with_experts } else { Some(dense) },
            memory: memory.filter(|_| !has_experts),
        })
    }
}
