//! Describes devices: their peak figures, and the fraction of those that training reaches.
//!
//! `docs/guides/planning.md` gives the source of each preset's figures.

use serde::{Deserialize, Serialize};

/// One kind of device, and how such devices are connected.
#[derive(Clone, Debug, Serialize)]
pub struct Hardware {
    pub name: String,
    /// The memory that a process can use.
    pub memory_gib: f64,
    /// The peak for dense bf16 arithmetic. The peak for FP8 is twice that.
    pub tflops: f64,
    pub has_fp8: bool,
    /// The device is NVIDIA's, so Transformer Engine can overlap tensor-parallel communication with computation.
    #[serde(skip)]
    pub is_nvidia: bool,
    pub memory_gb_per_second: f64,
    /// The bandwidth to the other devices of the same node, in one direction.
    pub link_gb_per_second: f64,
    /// The bandwidth to other nodes, for each device and in one direction.
    pub network_gb_per_second: f64,
    pub devices_per_node: u64,
    /// `None` for hardware that no published run has calibrated.
    #[serde(skip)]
    pub(super) generation: Option<Generation>,
    #[serde(skip)]
    pub(super) efficiency: Efficiency,
}

/// The user's own description of a device, with the fields of [`Hardware`].
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HardwareSpec {
    /// A preset that supplies the figures that are left out.
    pub base: Option<String>,
    pub memory_gib: Option<f64>,
    pub tflops: Option<f64>,
    pub has_fp8: Option<bool>,
    pub memory_gb_per_second: Option<f64>,
    pub link_gb_per_second: Option<f64>,
    pub network_gb_per_second: Option<f64>,
    pub devices_per_node: Option<u64>,
}

/// A generation of NVIDIA GPUs. Each has its own fitted [`Efficiency`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Generation {
    Ampere,
    Hopper,
    Blackwell,
}

/// The seven constants of the time model. All but the last are the fraction of a peak figure that training reaches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Efficiency {
    pub matmul: f64,
    /// A further factor for matrix products in FP8, relative to twice their speed in bf16. It can exceed 1, because
    /// bf16 draws more power for the same work.
    pub fp8: f64,
    pub attention: f64,
    pub memory: f64,
    pub link: f64,
    pub network: f64,
    /// The cost of launching the kernels of one layer's forward pass, in milliseconds.
    pub launch_ms: f64,
}

/// The planner's mean errors in percent, on published runs that were left out of the calibration. A field is `None` if
/// no such run measured it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct MeanError {
    pub step_time: Option<f64>,
    pub memory: Option<f64>,
}

impl Efficiency {
    /// The starting point of a calibration, and the constants for hardware that has no measurements.
    pub const UNCALIBRATED: Self = Self::of([0.75, 0.9, 0.55, 0.8, 0.7, 0.7, 0.15]);

    pub const fn of([matmul, fp8, attention, memory, link, network, launch_ms]: [f64; 7]) -> Self {
        Self { matmul, fp8, attention, memory, link, network, launch_ms }
    }
}

impl Generation {
    /// Returns the fitted constants. A test in `calibration.rs` computes them, and fails when these are out of date.
    pub fn efficiency(self) -> Efficiency {
        Efficiency::of(match self {
            Self::Ampere => [0.883, 0.9, 0.55, 0.788, 0.744, 0.699, 0.15],
            Self::Hopper => [0.639, 1.259, 0.417, 0.877, 0.794, 0.726, 0.157],
            Self::Blackwell => [0.504, 1.5, 0.38, 0.769, 0.621, 0.906, 0.183],
        })
    }
}

/// Each preset has a name, a generation and five figures: GiB, TFLOP/s, and the GB/s of the memory, the link and the
/// network.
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

const DEFAULT_DEVICES_PER_NODE: u64 = 8;

impl Hardware {
    /// Returns the preset with this name, ignoring case, spaces, hyphens and underscores.
    pub fn preset(name: &str) -> Result<Self, String> {
        let normalize = |name: &str| name.to_lowercase().replace([' ', '-', '_'], "");
        let found = PRESETS.into_iter().find(|(known, ..)| normalize(known) == normalize(name));
        let names = || PRESETS.map(|(name, ..)| name).join(", ");
        let (name, generation, [memory_gib, tflops, memory, link, network]) = found.ok_or_else(|| {
            format!(
                "there is no hardware `{name}`; choose among {}, or name a TOML file that describes your device",
                names()
            )
        })?;
        Ok(Self {
            name: name.to_owned(),
            memory_gib,
            tflops,
            is_nvidia: generation.is_some(),
            // The presets without FP8 are the A100s and the Ascends.
            has_fp8: !name.starts_with('A'),
            memory_gb_per_second: memory,
            link_gb_per_second: link,
            network_gb_per_second: network,
            devices_per_node: DEFAULT_DEVICES_PER_NODE,
            generation,
            efficiency: generation.map_or(Efficiency::UNCALIBRATED, Generation::efficiency),
        })
    }

    /// Builds hardware from the user's own figures. It takes its efficiency from the base preset, but counts as
    /// uncalibrated.
    pub fn of(name: &str, figures: &HardwareSpec) -> Result<Self, String> {
        let base = figures.base.as_deref().map(Self::preset).transpose()?;
        let figure =
            |field: &str, given: Option<f64>, of_base: fn(&Self) -> f64| match given.or(base.as_ref().map(of_base)) {
                Some(figure) if (1e-3..1e9).contains(&figure) => Ok(figure),
                Some(figure) => Err(format!("{field} is {figure}; it must be from 0.001 to a billion")),
                None => Err(format!("{field} is missing; give it, or a preset as `base`")),
            };
        Ok(Self {
            name: name.to_owned(),
            memory_gib: figure("memory_gib", figures.memory_gib, |base| base.memory_gib)?,
            tflops: figure("tflops", figures.tflops, |base| base.tflops)?,
            is_nvidia: base.as_ref().is_some_and(|base| base.is_nvidia),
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
            devices_per_node: super::check_range(
                "devices_per_node",
                figures.devices_per_node.unwrap_or(DEFAULT_DEVICES_PER_NODE),
                1 << 20,
            )?,
            generation: None,
            efficiency: base.map_or(Efficiency::UNCALIBRATED, |base| base.efficiency),
        })
    }

    /// Returns how far off predictions are on this hardware, or `None` if no published run can show that. A test in
    /// `calibration.rs` keeps these numbers up to date.
    pub fn mean_error(&self, has_experts: bool) -> Option<MeanError> {
        let (dense_time, moe_time, dense_memory) = match self.generation? {
            Generation::Ampere => (5.0, None, None),
            Generation::Hopper => (7.0, Some(16.0), Some(5.0)),
            Generation::Blackwell => (13.0, Some(17.0), Some(1.0)),
        };
        Some(if has_experts {
            MeanError { step_time: moe_time, memory: None }
        } else {
            MeanError { step_time: Some(dense_time), memory: dense_memory }
        })
    }
}
