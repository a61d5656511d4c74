//! The description of a framework's checkpoints. The `checkpoint` module works from this description, and never asks
//! which framework it is dealing with.

/// What a complete checkpoint consists of, and what else the framework keeps in the checkpoint folder.
///
/// The default describes the simplest case: each checkpoint is a file or a folder of files, and nothing else is in the
/// checkpoint folder. Start from it, and set the fields that differ:
///
/// ```text
/// CheckpointLayout { required_files: vec!["DONE".to_owned()], ..CheckpointLayout::default() }
/// ```
#[derive(Clone, Debug, Default)]
pub struct CheckpointLayout {
    /// How the weights are stored, which decides how their files are checked.
    pub weights: WeightsFormat,
    /// Files that a save writes after the weights, in that order. A checkpoint is incomplete without them.
    pub required_files: Vec<String>,
    /// Whether the trainer wrote the file with this path within a checkpoint. Other files, such as a user's notes or an
    /// export, are neither checked nor hashed. `None` means that every file is the trainer's.
    pub trainer_files: Option<fn(&str) -> bool>,
    /// A plain file with a checkpoint's name is not a checkpoint.
    pub must_be_a_folder: bool,
    /// A file in each checkpoint that lists the job's settings, in a form that `Framework::read_line` understands.
    pub settings_file: Option<&'static str>,
    /// The files in the checkpoint folder that tell the trainer which checkpoint to load.
    pub trackers: TrackerFiles,
    /// The trainer may keep short-lived checkpoints, with tracker files of their own, in `non_persistent/`.
    pub has_non_persistent: bool,
    /// A folder named `release` holds converted weights, and counts as the checkpoint of step 0.
    pub has_release: bool,
    /// The data loaders' state may be saved outside the checkpoint, as in `energon/iter_N/`. That state is checked,
    /// moved and deleted along with its checkpoint.
    pub has_loader_state: bool,
    /// Each rank writes a file of weights with the same name in every save. If nothing in a checkpoint lists those
    /// files, one with fewer of them than the checkpoint before it is taken to lack a rank.
    pub rank_files_repeat: bool,
    /// A save that the job died in is recognised at any step, by its missing `.metadata` or a missing rank, and a
    /// launch sets it aside. Otherwise, only the newest checkpoint is suspected of being such a save.
    pub dead_saves_are_recognisable: bool,
}

impl CheckpointLayout {
    /// Whether the trainer wrote this file of a checkpoint. See [`Self::trainer_files`].
    pub fn is_trainer_file(&self, name: &str) -> bool {
        self.trainer_files.is_none_or(|is_trainer_file| is_trainer_file(name))
    }

    /// Whether the framework writes any tracker file.
    pub fn has_trackers(&self) -> bool {
        self.trackers != TrackerFiles::None
    }

    /// Whether the framework needs `latest_train_state.pt` in order to resume.
    pub fn requires_state_tracker(&self) -> bool {
        self.trackers == TrackerFiles::TextAndState
    }
}

/// How a checkpoint stores its weights. `checkpoint/inspect/contents.rs` has one check for each variant.
#[derive(Clone, Copy, Debug)]
pub enum WeightsFormat {
    /// Any files. The required files may be empty, and may be folders. If the checkpoint turns out to be a PyTorch
    /// distributed checkpoint, it is checked as one.
    Files {
        /// A further check, for a format whose file names show what else must be there.
        find_missing: Option<FindMissingFile>,
    },
    /// A PyTorch distributed checkpoint: shards, and a `.metadata` that lists them and is written after them.
    TorchDistributed {
        /// A checkpoint with no key that begins like this holds only the model, so a job cannot resume from it.
        training_state_prefix: &'static str,
    },
    /// One of Megatron's formats: `torch_dist`, `fsdp_dtensor`, `torch_dcp`, or the legacy format with a folder for
    /// each rank. The required files must not be empty.
    Megatron,
}

impl Default for WeightsFormat {
    fn default() -> Self {
        Self::Files { find_missing: None }
    }
}

/// Given the paths of a checkpoint's files, returns a path that should be among them and is not.
pub type FindMissingFile = fn(&[&str]) -> Option<String>;

/// Which tracker files a framework writes after each save.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TrackerFiles {
    /// The trainer loads the checkpoint with the highest step.
    #[default]
    None,
    /// `latest_checkpointed_iteration.txt` holds the step to load.
    Text,
    /// `latest_train_state.pt` is required too. Wherever that file exists, it takes precedence over the text tracker.
    TextAndState,
}
