//! Reads the tracker files, which tell the trainer which checkpoint to resume from. `operations::repoint` writes them.
//!
//! The *text tracker* holds a step, and Megatron and VeRL both write it. Bridge also writes the *state tracker*, which
//! is a copy of a file in the checkpoint. The trainer rewrites them in place after each save, the state tracker first.

use std::path::Path;

use super::folder::RELEASE;
use crate::domain::framework::{self, CheckpointLayout};
use crate::domain::health::{CheckpointDir, CheckpointKind};
use crate::sys::network_fs;
use crate::sys::reading::{self, ReadError, Reading};

pub const TEXT_TRACKER: &str = "latest_checkpointed_iteration.txt";
pub const STATE_TRACKER: &str = "latest_train_state.pt";
/// The file in each checkpoint of which the state tracker is a copy.
pub const TRAIN_STATE: &str = "train_state.pt";
const MAX_BYTES: u64 = 16 << 20;

/// The contents of one folder's tracker files. A missing file is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trackers {
    pub text: Option<String>,
    pub state: Option<Vec<u8>>,
}

/// Reads up to 16 MiB of a file.
pub fn read_small(path: &Path) -> Reading<Vec<u8>> {
    reading::read_with(path, |path| network_fs::read_up_to(path, MAX_BYTES))
}

/// Reads a small file of a checkpoint. If a network file system returns only zeros, the read counts as failed, so that
/// the zeros are neither compared with a tracker file nor copied into one.
pub fn read_rejecting_zeros(path: &Path) -> Reading<Vec<u8>> {
    match read_small(path) {
        Reading::Present(bytes) if network_fs::are_suspect_zeros(path, &bytes) => {
            Reading::Unknown(ReadError::implausible(path, "it reads as zeros"))
        }
        other => other,
    }
}

impl Trackers {
    pub fn read(dir: &Path) -> Result<Self, ReadError> {
        let text = read_small(&dir.join(TEXT_TRACKER)).known()?;
        let state = read_small(&dir.join(STATE_TRACKER)).known()?;
        Ok(Self { text: text.map(|text| String::from_utf8_lossy(&text).trim().to_owned()), state })
    }

    /// The name of a tracker file that holds only zeros.
    pub fn zeroed_file(&self) -> Option<&'static str> {
        let files = [(TEXT_TRACKER, self.text.as_ref().map(String::as_bytes)), (STATE_TRACKER, self.state.as_deref())];
        files.into_iter().find(|(_, bytes)| bytes.is_some_and(network_fs::are_zeros)).map(|(name, _)| name)
    }

    pub fn any_exists(&self) -> bool {
        self.text.is_some() || self.state.is_some()
    }

    /// Whether either file is empty, which it is for an instant while the trainer rewrites it.
    pub fn any_is_empty(&self) -> bool {
        self.text.as_ref().is_some_and(String::is_empty) || self.state.as_ref().is_some_and(Vec::is_empty)
    }

    /// The step in the text tracker. `release` counts as step 0.
    pub fn text_step(&self) -> Option<u64> {
        self.text.as_ref().and_then(|text| if text == RELEASE { Some(0) } else { text.parse().ok() })
    }

    /// Whether the text tracker points at this checkpoint.
    pub fn text_points_at(&self, checkpoint: &CheckpointDir) -> bool {
        self.text_step() == Some(checkpoint.step)
            && (checkpoint.kind == CheckpointKind::Release) == (self.text.as_deref() == Some(RELEASE))
    }

    /// Whether the state tracker is a copy of this checkpoint's `train_state.pt`.
    pub fn state_points_at(&self, checkpoint: &CheckpointDir) -> Result<bool, ReadError> {
        let Some(state) = self.state.as_ref().filter(|state| !state.is_empty()) else { return Ok(false) };
        Ok(read_rejecting_zeros(&checkpoint.path.join(TRAIN_STATE)).unless_transient()?.as_ref() == Some(state))
    }

    /// The checkpoint that was saved last, if the text tracker has overshot it. `checkpoints` is sorted by step.
    ///
    /// When an asynchronous save ends, Bridge before 0.5 writes the step that training has reached by then, instead of
    /// the step that was saved. That later step may have a save of its own in progress. The job still resumes
    /// correctly, because Bridge goes by the state tracker.
    pub fn overshot_checkpoint<'a>(
        &self,
        layout: &CheckpointLayout,
        checkpoints: impl DoubleEndedIterator<Item = &'a CheckpointDir>,
    ) -> Result<Option<&'a CheckpointDir>, ReadError> {
        if !layout.requires_state_tracker() {
            return Ok(None);
        }
        let (Some(text_step), Some(settings_file)) = (self.text_step(), layout.settings_file) else { return Ok(None) };
        // Those versions write the settings file after the tracker files. So the state tracker must belong to the
        // newest checkpoint that has a settings file.
        for checkpoint in checkpoints.rev().filter(|checkpoint| checkpoint.step <= text_step) {
            let path = checkpoint.path.join(settings_file);
            match reading::symlink_metadata(&path) {
                Reading::Absent => continue,
                Reading::Unknown(unknown) if unknown.is_transient => return Err(unknown),
                Reading::Present(_) | Reading::Unknown(_) => {}
            }
            if checkpoint.step == text_step || !self.state_points_at(checkpoint)? {
                break;
            }
            let yaml = read_rejecting_zeros(&path).unless_transient()?.unwrap_or_default();
            return Ok(framework::settings_in_yaml(&String::from_utf8_lossy(&yaml)).async_save.then_some(checkpoint));
        }
        Ok(None)
    }

    /// Says how the state tracker would keep a job from resuming from `checkpoint`, which the text tracker points at.
    /// `state_points_at_it` is the result of [`Self::state_points_at`].
    pub fn state_problem(
        &self,
        checkpoint: &CheckpointDir,
        layout: &CheckpointLayout,
        state_points_at_it: bool,
    ) -> Option<String> {
        let is_required = layout.requires_state_tracker() && checkpoint.kind != CheckpointKind::Release;
        match &self.state {
            None if is_required => Some(format!("{STATE_TRACKER} is missing")),
            Some(_) if !state_points_at_it => Some(format!("{STATE_TRACKER} is not that of step {}", checkpoint.step)),
            _ => None,
        }
    }

    /// Says what is wrong with a text tracker that points at no existing checkpoint.
    pub fn text_problem(&self) -> String {
        match (self.text_step(), &self.text) {
            (Some(step), _) => format!("{TEXT_TRACKER} names step {step}, which is not there"),
            (None, Some(_)) => format!("{TEXT_TRACKER} holds no step"),
            (None, None) => format!("{TEXT_TRACKER} is missing"),
        }
    }
}
