//! Tests trainctl's guarantees on a network file system that fails, hangs, gives wrong answers or is not mounted.

mod absent_as_root;
mod before_launch_as_root;
mod boot_as_root;
mod checkpoints;
mod data_as_root;
mod gluster_as_root;
mod hangs_as_root;
mod outages_as_root;
mod rig_as_root;
mod state_as_root;
mod sweep_as_root;
