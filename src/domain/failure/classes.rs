//! The classes of failure, with the restart policy and the remedy of each.
//!
//! `docs/contributing/extending.md` has the steps for adding a class.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Finding, RetryCondition};

/// Why an attempt failed. The journal, alerts and JSON output hold its name in snake case, so names never change.
#[derive(
    Clone, Debug, Default, PartialEq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::EnumIter,
)]
#[cfg_attr(test, derive(strum::EnumMessage))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FailureClass {
    /// A rank ran out of GPU memory.
    CudaOom,
    /// A rank ran out of memory on an Ascend NPU.
    NpuOom,
    /// A rank ran out of memory on a Moore Threads GPU.
    MusaOom,
    /// The host or the container ran out of memory. Either an allocation failed, or the kernel or the scheduler killed
    /// a process for using too much.
    HostOom,
    /// A process of the job was killed with SIGKILL, or Slurm lost its node, and nothing shows that memory ran out.
    Sigkill,
    /// A collective operation timed out, usually because one rank was stuck or had died.
    NcclTimeout,
    /// A rank lost its connection to another rank. Either that rank died, or the network failed.
    NcclRemote,
    /// A GPU had an uncorrectable memory error.
    GpuEcc,
    /// An NVLink or an NVSwitch had a fatal error.
    GpuNvlink,
    /// A GPU fell off the bus, stopped responding or needs a reset, or the NVIDIA driver is not working.
    GpuLost,
    /// NVIDIA's Fabric Manager is not running or has not finished setting up the GPUs, so CUDA or NCCL could not start.
    FabricManager,
    /// The job could not reach its GPUs. Usually its container was not given them, or lost access to them while it ran.
    ContainerGpuAccess,
    /// The loss or the gradients became NaN or infinite.
    Nan,
    /// A disk or a quota ran out of space. The supervisor also gives this class to a run that it stopped because no
    /// further checkpoint would fit.
    DiskFull,
    /// A file system failed, with an I/O error or a stale handle, or because it was disconnected or read-only.
    Storage,
    /// The job ran out of shared memory in `/dev/shm`, or a rank died of a bus error (SIGBUS).
    Shm,
    /// A port that the job needs, usually the rendezvous port, is held by another process.
    AddrInUse,
    /// The ranks could not all connect to each other at start-up.
    Rendezvous,
    /// The job's code, arguments or environment are wrong. Examples are a failed import, an unknown option, a
    /// checkpoint that does not fit the model, and any plain Python error before the first step.
    ImportConfig,
    /// The training data is missing, damaged or used up, or does not suit the tokenizer. A plain Python error in a
    /// dataset's code also gets this class.
    Dataset,
    /// The job could not load its checkpoint, because a file is missing or damaged.
    CorruptCheckpoint,
    /// A signal from outside, such as a SIGTERM to torchrun, ended the job without a save.
    StopLostCheckpoint,
    /// A collective operation timed out on Ascend NPUs.
    HcclTimeout,
    /// Ascend's HCCL could not start, often because processes of the previous job still hold the NPUs.
    HcclInit,
    /// A collective operation timed out on Moore Threads GPUs.
    McclTimeout,
    /// Moore Threads' MUSA runtime or driver reported an error.
    MusaError,
    /// The job stopped making progress. Either trainctl's watchdog killed it, or a heartbeat or a data loader of its
    /// own timed out.
    Hang,
    /// The job failed during an outage of one of its mounts, or before its next save after that outage.
    Outage,
    /// The job exited cleanly, but its last save left no good checkpoint. If this happens to a save in the middle of
    /// training, trainctl only sends an alert.
    BadSave,
    /// The loss spiked or collapsed. `trainctl explain` reports this class for a job that did not otherwise fail.
    LossSpike,
    /// The job failed in a way that has no class of its own, such as an illegal memory access or a segmentation fault.
    #[default]
    Unknown,
    /// The log shows no fatal error.
    None,
    /// A class from one of the user's own signatures, or from a later version of trainctl.
    #[serde(untagged)]
    #[strum(default)]
    Custom(String),
}

/// Where the cause of a class lies. This decides which node is blamed, and whether a checkpoint can be.
#[derive(PartialEq)]
enum Source {
    /// The node's own hardware. A spare host replaces the node.
    Hardware,
    /// The host, the storage or another service. No checkpoint is ever blamed.
    Environment,
    /// The nodes did not find each other. Another node may be at fault, and no checkpoint is.
    Rendezvous,
    /// A collective failed. Another node may be at fault, and so may a checkpoint.
    Collective,
    /// Anything else. If it repeats soon after a checkpoint is loaded, that checkpoint is set aside.
    PossiblyTheJob,
}

/// The usual response to a class, which a signature can override. The fields are those of [`Finding`].
struct Policy {
    retry: bool,
    retry_condition: Option<RetryCondition>,
    pause: Duration,
    remedy: &'static str,
}

impl Policy {
    fn retry(remedy: &'static str) -> Self {
        Self { retry: true, retry_condition: None, pause: Duration::ZERO, remedy }
    }

    fn give_up(remedy: &'static str) -> Self {
        Self { retry: false, ..Self::retry(remedy) }
    }

    /// In a supervised run the condition decides. `retry` is then only what `explain` reports for a log with no run.
    fn depending_on(self, condition: RetryCondition) -> Self {
        Self { retry_condition: Some(condition), ..self }
    }

    fn after_seconds(self, seconds: u64) -> Self {
        Self { pause: Duration::from_secs(seconds), ..self }
    }
}

impl FailureClass {
    /// A finding of this class, with no evidence yet.
    pub fn finding(&self) -> Finding {
        let Policy { retry, retry_condition, pause, remedy } = self.policy();
        Finding { class: self.clone(), retry, retry_condition, pause, remedy: remedy.to_owned(), ..Finding::default() }
    }

    /// Whether the node itself is broken, so that another node would not fail in this way.
    pub fn is_a_hardware_fault(&self) -> bool {
        self.source() == Source::Hardware
    }

    /// Whether a healthy node shows this class when one of its peers has failed.
    pub fn may_be_caused_by_a_peer(&self) -> bool {
        matches!(self.source(), Source::Collective | Source::Rendezvous)
    }

    /// Whether the cause lies outside the job, so that resuming from an earlier checkpoint cannot help.
    pub fn is_external(&self) -> bool {
        matches!(self.source(), Source::Hardware | Source::Environment | Source::Rendezvous)
    }

    /// Whether only the supervisor assigns this class, since no log shows it.
    pub fn is_assigned_by_the_supervisor(&self) -> bool {
        matches!(self, Self::Outage | Self::BadSave | Self::LossSpike)
    }

    fn source(&self) -> Source {
        match self {
            Self::GpuLost | Self::GpuEcc | Self::GpuNvlink => Source::Hardware,
            Self::Sigkill
            | Self::HostOom
            | Self::AddrInUse
            | Self::ContainerGpuAccess
            | Self::StopLostCheckpoint
            | Self::HcclInit
            | Self::Storage
            | Self::FabricManager
            | Self::DiskFull => Source::Environment,
            Self::Rendezvous => Source::Rendezvous,
            Self::NcclRemote | Self::NcclTimeout | Self::HcclTimeout | Self::McclTimeout => Source::Collective,
            Self::CudaOom
            | Self::NpuOom
            | Self::MusaOom
            | Self::Nan
            | Self::Shm
            | Self::ImportConfig
            | Self::Dataset
            | Self::CorruptCheckpoint
            | Self::MusaError
            | Self::Hang
            | Self::Outage
            | Self::BadSave
            | Self::LossSpike
            | Self::Unknown
            | Self::None
            | Self::Custom(_) => Source::PossiblyTheJob,
        }
    }

    fn policy(&self) -> Policy {
        match self {
            Self::CudaOom => {
                Policy::give_up("Use a smaller micro-batch, recompute activations, or end what else holds GPU memory.")
                    .depending_on(RetryCondition::RanLong)
            }
            Self::NpuOom => {
                Policy::give_up("Use a smaller micro-batch, recompute activations, or end what else holds NPU memory.")
                    .depending_on(RetryCondition::RanLong)
            }
            Self::MusaOom => {
                Policy::give_up("Use a smaller micro-batch, recompute activations, or end what else holds GPU memory.")
                    .depending_on(RetryCondition::RanLong)
            }
            Self::HostOom => {
                Policy::retry("Use fewer data loader workers, or raise the memory limit. Saves need extra memory.")
            }
            Self::Sigkill => {
                Policy::retry("Something killed a process of the job. Look in `dmesg` for the out-of-memory killer.")
            }
            Self::NcclTimeout => Policy::retry("Suspect the rank that did not complain, and its GPU and link."),
            Self::NcclRemote => {
                Policy::retry("Look for an earlier error in the logs of the other ranks, and check the network links.")
            }
            Self::GpuEcc => Policy::give_up("Reset the GPU with `nvidia-smi -r`, or run without that GPU."),
            Self::GpuNvlink => Policy::give_up("Reboot the node, or run without that node."),
            Self::GpuLost => Policy::give_up("Reboot the node. If the GPU does not come back, have it replaced."),
            Self::FabricManager => Policy::retry(
                "CUDA cannot start until Fabric Manager has set the GPUs up. See \
                 `systemctl status nvidia-fabricmanager`. Its version must match the driver's.",
            )
            .after_seconds(60),
            Self::ContainerGpuAccess => {
                Policy::retry("A new container gets the GPUs back. Avoid `systemctl daemon-reload` during a run.")
            }
            Self::Nan => Policy::retry(
                "If it recurs at the same step, check the data and the learning rate. If it recurs at another step, \
                 suspect a GPU.",
            ),
            Self::DiskFull => {
                Policy::give_up("Free some space, on the cache and home disks too, and check the quota and the inodes.")
            }
            Self::Storage => Policy::retry(
                "A file system failed a read or a write. Check its mount on that node, and look in `dmesg`.",
            ),
            Self::Shm => Policy::give_up(
                "Use docker.ipc = \"host\", or a larger docker.shm_size or /dev/shm. PyTorch reports the same error \
                 when a data loader cannot read a mapped file, so check the data's mount too.",
            )
            .depending_on(RetryCondition::RanLong),
            Self::AddrInUse => Policy::retry(
                "Stop the process that holds the port, which `trainctl check` names, or use another port.",
            ),
            Self::Rendezvous => {
                Policy::retry("Check that every node started, and can reach the master's address and port.")
                    .depending_on(RetryCondition::WorkedBefore)
            }
            Self::ImportConfig => Policy::give_up(
                "Correct the script, its arguments or the image. `trainctl check --recipe` tries them with no GPU.",
            ),
            Self::Dataset => Policy::give_up(
                "Validate the data with `trainctl check`, and rebuild its cache with `trainctl prewarm --rebuild`.",
            ),
            Self::CorruptCheckpoint => Policy::give_up(
                "Run `trainctl checkpoints verify --deep`, and `trainctl rollback` to an earlier checkpoint. If \
                 none of them loads, the model's config has changed.",
            )
            .depending_on(RetryCondition::EarlierCheckpoint),
            Self::StopLostCheckpoint => Policy::retry(
                "The run resumes from its previous checkpoint. Stop it with `trainctl graceful-stop`, not by a \
                 signal to torchrun.",
            ),
            Self::HcclTimeout => Policy::retry("Find the rank that is stuck, which the message names."),
            Self::HcclInit => {
                Policy::retry("Kill any processes that are left from the previous job, and wait ten seconds.")
                    .after_seconds(10)
            }
            Self::McclTimeout => Policy::retry("Suspect the rank that did not complain, and its GPU and link."),
            Self::MusaError => {
                Policy::retry("If it recurs, look in `dmesg` for MTGPU errors, and run without that GPU.")
            }
            Self::Hang => Policy::retry(
                "In hang.txt, look at the rank whose stack differs from the others. If the job was only slow, raise \
                 watchdog.stall_timeout or watchdog.floor.",
            ),
            Self::Outage => {
                Policy::retry("The run resumes by itself. Ask whoever runs that file system what happened.")
            }
            Self::BadSave => Policy::give_up(
                "Run `trainctl checkpoints list`, and check that every node saves to the same folder and that it \
                 has free space. A restart goes back to the last good checkpoint.",
            ),
            Self::LossSpike => Policy::give_up(""),
            Self::Unknown | Self::Custom(_) => {
                Policy::retry("Read the end of the log. A [[signature]] in the config can name this failure.")
            }
            Self::None => Policy::give_up(""),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::json;
    use strum::IntoEnumIterator;

    use super::*;

    /// Journals and users' scripts hold these names. Add to the list, but never change or remove a name.
    const STORED_NAMES: &[&str] = &[
        "cuda_oom",
        "npu_oom",
        "musa_oom",
        "host_oom",
        "sigkill",
        "nccl_timeout",
        "nccl_remote",
        "gpu_ecc",
        "gpu_nvlink",
        "gpu_lost",
        "fabric_manager",
        "container_gpu_access",
        "nan",
        "disk_full",
        "storage",
        "shm",
        "addr_in_use",
        "rendezvous",
        "import_config",
        "dataset",
        "corrupt_checkpoint",
        "stop_lost_checkpoint",
        "hccl_timeout",
        "hccl_init",
        "mccl_timeout",
        "musa_error",
        "hang",
        "outage",
        "bad_save",
        "loss_spike",
        "unknown",
        "none",
    ];

    fn assert_is_named(class: &FailureClass, name: &str) {
        assert_eq!(class.to_string(), name);
        assert_eq!(&FailureClass::from(name), class);
        assert_eq!(serde_json::to_value(class).unwrap(), json!(name));
        assert_eq!(&serde_json::from_value::<FailureClass>(json!(name)).unwrap(), class);
    }

    #[test]
    fn every_class_keeps_its_stored_name() {
        let mut names = BTreeSet::new();
        for class in FailureClass::iter().filter(|class| !matches!(class, FailureClass::Custom(_))) {
            assert_is_named(&class, &class.to_string());
            names.insert(class.to_string());
        }
        assert_eq!(names, STORED_NAMES.iter().map(|name| name.to_string()).collect());
    }

    #[test]
    fn an_unknown_name_survives_as_a_custom_class() {
        for name in ["licence", "custom", "CudaOom"] {
            assert_is_named(&FailureClass::Custom(name.to_owned()), name);
        }
    }
}
