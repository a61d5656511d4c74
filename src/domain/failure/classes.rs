//! The classes of failure, and what to do about each.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Condition, Finding};

/// Why an attempt failed. The journal, alerts and JSON output hold its name in snake case, so names never change.
#[derive(
    Clone, Debug, Default, PartialEq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FailureClass {
    CudaOom,
    NpuOom,
    MusaOom,
    HostOom,
    Sigkill,
    NcclTimeout,
    NcclRemote,
    GpuEcc,
    GpuNvlink,
    GpuLost,
    FabricManager,
    ContainerGpuAccess,
    Nan,
    DiskFull,
    Storage,
    Shm,
    AddrInUse,
    Rendezvous,
    ImportConfig,
    Dataset,
    CorruptCheckpoint,
    StopLostCheckpoint,
    HcclTimeout,
    HcclInit,
    McclTimeout,
    MusaError,
    Hang,
    Outage,
    BadSave,
    LossSpike,
    #[default]
    Unknown,
    None,
    /// A class from one of the user's own signatures, or from a later version of trainctl.
    #[serde(untagged)]
    #[strum(default)]
    Custom(String),
}

/// The usual response to a class. A signature can override it.
struct Policy {
    retry: bool,
    depends: Option<Condition>,
    pause: Duration,
    remedy: &'static str,
}

impl Policy {
    fn retry(remedy: &'static str) -> Self {
        Self { retry: true, depends: None, pause: Duration::ZERO, remedy }
    }

    fn give_up(remedy: &'static str) -> Self {
        Self { retry: false, ..Self::retry(remedy) }
    }

    /// In a supervised run the condition decides, and `retry` is only what `explain` says of a bare log.
    fn depending_on(self, condition: Condition) -> Self {
        Self { depends: Some(condition), ..self }
    }

    fn after_seconds(self, seconds: u64) -> Self {
        Self { pause: Duration::from_secs(seconds), ..self }
    }
}

impl FailureClass {
    /// A finding of this class, with no evidence yet.
    pub fn finding(&self) -> Finding {
        let Policy { retry, depends, pause, remedy } = self.policy();
        Finding { class: self.clone(), retry, depends, pause, remedy: remedy.to_owned(), ..Finding::default() }
    }

    /// Whether the node itself is broken, so that another node would not fail in this way.
    pub fn is_a_hardware_fault(&self) -> bool {
        matches!(self, Self::GpuLost | Self::GpuEcc | Self::GpuNvlink)
    }

    /// Whether a healthy node shows this class when one of its peers has failed.
    pub fn may_be_caused_by_a_peer(&self) -> bool {
        matches!(self, Self::NcclRemote | Self::NcclTimeout | Self::HcclTimeout | Self::McclTimeout | Self::Rendezvous)
    }

    /// Whether the cause lies outside the job, so that resuming from an earlier checkpoint cannot help.
    pub fn is_external(&self) -> bool {
        self.is_a_hardware_fault()
            || matches!(
                self,
                Self::Sigkill
                    | Self::HostOom
                    | Self::AddrInUse
                    | Self::Rendezvous
                    | Self::ContainerGpuAccess
                    | Self::StopLostCheckpoint
                    | Self::HcclInit
                    | Self::Storage
                    | Self::FabricManager
                    | Self::DiskFull
            )
    }

    /// Whether only the supervisor assigns this class, since no log shows it.
    pub fn is_assigned_by_the_supervisor(&self) -> bool {
        matches!(self, Self::Outage | Self::BadSave | Self::LossSpike)
    }

    fn policy(&self) -> Policy {
        match self {
            Self::CudaOom => {
                Policy::give_up("Use a smaller micro-batch, recompute activations, or end what else holds GPU memory.")
                    .depending_on(Condition::RanLong)
            }
            Self::NpuOom => {
                Policy::give_up("Use a smaller micro-batch, recompute activations, or end what else holds NPU memory.")
                    .depending_on(Condition::RanLong)
            }
            Self::MusaOom => {
                Policy::give_up("Use a smaller micro-batch, recompute activations, or end what else holds GPU memory.")
                    .depending_on(Condition::RanLong)
            }
            Self::HostOom => {
                Policy::retry("Use fewer data loader workers, or raise the memory limit. Saves need extra memory.")
            }
            Self::Sigkill => {
                Policy::retry("Something killed a process of the job. Look in `dmesg` for the out-of-memory killer.")
            }
            Self::NcclTimeout => Policy::retry("Suspect the rank that did not complain, and its GPU and link."),
            Self::NcclRemote => Policy::retry("Look for an earlier error of the peer, and check the links."),
            Self::GpuEcc => Policy::give_up("Reset the GPU with `nvidia-smi -r`, or leave it out."),
            Self::GpuNvlink => Policy::give_up("Reboot the node, or leave it out."),
            Self::GpuLost => Policy::give_up("Reboot the node. If the GPU does not come back, have it replaced."),
            Self::FabricManager => Policy::retry(
                "CUDA cannot start until Fabric Manager has set the GPUs up. See `systemctl status nvidia- \
                 fabricmanager`; its version must be the driver's.",
            )
            .after_seconds(60),
            Self::ContainerGpuAccess => {
                Policy::retry("A new container gets the GPUs back. Avoid `systemctl daemon-reload` during a run.")
            }
            Self::Nan => Policy::retry(
                "At the same step again, look at the data and the learning rate. At another, suspect a GPU.",
            ),
            Self::DiskFull => {
                Policy::give_up("Make room, on the cache and home disks too, and check the quota and inodes.")
            }
            Self::Storage => Policy::retry(
                "A file system failed a read or a write. Check its mount on that node, and look in `dmesg`.",
            ),
            Self::Shm => Policy::give_up(
                "Use docker.ipc = \"host\", or a larger docker.shm_size or /dev/shm. torch says the same when a \
                 loader cannot read mapped data, so check that mount too.",
            )
            .depending_on(Condition::RanLong),
            Self::AddrInUse => Policy::retry("End what holds the port, which `trainctl check` names, or use another."),
            Self::Rendezvous => {
                Policy::retry("Check that every node started, and can reach the master's address and port.")
                    .depending_on(Condition::WorkedBefore)
            }
            Self::ImportConfig => Policy::give_up(
                "Correct the script, its arguments or the image. `trainctl check --recipe` tries them with no GPU.",
            ),
            Self::Dataset => Policy::give_up(
                "Validate the data with `trainctl check`, and rebuild its cache with `trainctl prewarm --rebuild`.",
            ),
            Self::CorruptCheckpoint => Policy::give_up(
                "Run `trainctl checkpoints verify --deep`, and `trainctl rollback` to an earlier one. If none \
                 loads, the model's config has changed.",
            )
            .depending_on(Condition::EarlierCheckpoint),
            Self::StopLostCheckpoint => Policy::retry(
                "The run resumes from the save before. Stop it with `trainctl graceful-stop`, not by a signal to \
                 torchrun.",
            ),
            Self::HcclTimeout => Policy::retry("Find the rank that is stuck, which the message names."),
            Self::HcclInit => {
                Policy::retry("End what is left of the last job, and wait ten seconds.").after_seconds(10)
            }
            Self::McclTimeout => Policy::retry("Suspect the rank that did not complain, and its GPU and link."),
            Self::MusaError => {
                Policy::retry("If it comes back, look in `dmesg` for MTGPU errors, and leave that GPU out.")
            }
            Self::Hang => Policy::retry(
                "Look at the stacks of the rank that differs. If the job was only slow, raise \
                 watchdog.stall_timeout or watchdog.floor.",
            ),
            Self::Outage => {
                Policy::retry("The run goes on by itself. Ask whoever runs that file system what happened.")
            }
            Self::BadSave => Policy::give_up(
                "Run `trainctl checkpoints list`, and check that every node saves to the same folder and that it \
                 has room. A restart goes back to the last good checkpoint.",
            ),
            Self::LossSpike => Policy::give_up(""),
            Self::Unknown | Self::Custom(_) => {
                Policy::retry("Read the end of the log. A [[signature]] in the config can name this failure.")
            }
            Self::None => Policy::give_up(""),
        }
    }
}
