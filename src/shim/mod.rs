//! The shim and the probe, and the supervisor's means of talking to them.
//!
//! The shim is a small static program that is the parent of the job on each node. It outlives the supervisor, delivers
//! signals and records how the job exited. The probe is a Python module that is loaded into the job, and reports which
//! signal handlers are installed and how far training has come.
//!
//! - `program/` is the shim's source, which `build.rs` compiles. `sitecustomize.py` is the probe, and
//!   the `trainctl_*.py` files are the hooks that it loads for particular frameworks.
//! - [`protocol`] defines the files through which they all communicate, and [`roles`] finds the ranks among a job's
//!   processes. Both are compiled into the shim and into trainctl.
//! - [`NodeFolder`] is the supervisor's access to those files, and [`log`] reads the job's output from a
//!   [`log_file`].
//! - [`steering`] passes requests for saves and changes to the probe, and reads its answers.
//! - [`stacks`] and [`flight_records`] gather evidence about which rank caused a hang, and [`timing`] about which one
//!   is slow.

pub mod data_state;
pub mod flight_records;
mod folder;
pub mod log;
pub mod log_file;
#[expect(dead_code, reason = "shared with the shim, which uses the other half")]
pub mod protocol;
#[expect(dead_code, reason = "shared with the shim, which uses the rest")]
pub mod roles;
pub mod stacks;
pub mod steering;
pub mod timing;

pub use folder::{Access, NodeFolder};

/// The shim's executable, which is written into each node's folder at launch.
pub const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/trainctl-shim"));
/// The name and the source of each of the probe's files.
const PROBE: [(&str, &str); 7] = [
    ("sitecustomize.py", include_str!("sitecustomize.py")),
    ("trainctl_blend.py", include_str!("trainctl_blend.py")),
    ("trainctl_datasets.py", include_str!("trainctl_datasets.py")),
    ("trainctl_loggers.py", include_str!("trainctl_loggers.py")),
    ("trainctl_steering.py", include_str!("trainctl_steering.py")),
    ("trainctl_timing.py", include_str!("trainctl_timing.py")),
    ("trainctl_torchtitan.py", include_str!("trainctl_torchtitan.py")),
];
