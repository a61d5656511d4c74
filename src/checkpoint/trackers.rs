//! Megatron's two files that name the checkpoint to resume from. It rewrites them in place, the state tracker first.
//! VeRL has the text tracker alone.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, bail};

use super::folder::{CheckpointFolder, Lock, RELEASE};
use super::moves;
use crate::domain::framework::{self, CheckpointLayout};
use crate::domain::health::{CheckpointDir, CheckpointKind};
use crate::sys::reading::{self, Reading, Unknown};
use crate::sys::{files, network_fs, user};

pub const TEXT: &str = "latest_checkpointed_iteration.txt";
pub const STATE: &str = "latest_train_state.pt";
/// The file in each checkpoint of which the state tracker is a copy.
pub const OWN_STATE: &str = "train_state.pt";
const LARGEST: u64 = 16 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trackers {
    pub text: Option<String>,
    pub state: Option<Vec<u8>>,
}

fn read_small(path: &Path) -> Reading<Vec<u8>> {
    reading::of(path, |path| network_fs::read_up_to(path, LARGEST))
}

/// For a file of a checkpoint's, whose zeros must neither be compared with a tracker nor copied into one.
fn without_zeros(path: &Path) -> Reading<Vec<u8>> {
    match read_small(path) {
        Reading::Present(bytes) if network_fs::are_doubtful_zeros(path, &bytes) => {
            Reading::Unknown(Unknown::implausible(path, "it reads as zeros"))
        }
        other => other,
    }
}

impl Trackers {
    pub fn read(dir: &Path) -> Result<Self, Unknown> {
        let text = read_small(&dir.join(TEXT)).known()?.map(|text| String::from_utf8_lossy(&text).trim().to_owned());
        Ok(Self { text, state: read_small(&dir.join(STATE)).known()? })
    }

    /// The name of one that holds only zeros.
    pub fn zeroed(&self) -> Option<&'static str> {
        let contents = [(TEXT, self.text.as_ref().map(String::as_bytes)), (STATE, self.state.as_deref())];
        contents.into_iter().find(|(_, bytes)| bytes.is_some_and(network_fs::are_zeros)).map(|(name, _)| name)
    }

    pub fn exist(&self) -> bool {
        self.text.is_some() || self.state.is_some()
    }

    /// One of them may be being rewritten at this instant.
    pub fn look_cut(&self) -> bool {
        self.text.as_ref().is_some_and(String::is_empty) || self.state.as_ref().is_some_and(Vec::is_empty)
    }

    pub fn text_step(&self) -> Option<u64> {
        self.text.as_ref().and_then(|text| if text == RELEASE { Some(0) } else { text.parse().ok() })
    }

    pub fn text_names(&self, found: &CheckpointDir) -> bool {
        self.text_step() == Some(found.step)
            && (found.kind == CheckpointKind::Release) == (self.text.as_deref() == Some(RELEASE))
    }

    pub fn state_names(&self, found: &CheckpointDir) -> Result<bool, Unknown> {
        let Some(state) = self.state.as_ref().filter(|state| !state.is_empty()) else { return Ok(false) };
        Ok(without_zeros(&found.path.join(OWN_STATE)).unless_transient()?.as_ref() == Some(state))
    }

    /// The checkpoint that was last saved, if the text tracker has overshot it. `found` is by step.
    ///
    /// When a save in the background ends, Bridge before 0.5 writes the step that it has reached by then. That step
    /// may have a save of its own under way. Bridge resumes by the state tracker, which is right.
    pub fn overshot<'a>(
        &self,
        layout: &CheckpointLayout,
        found: impl DoubleEndedIterator<Item = &'a CheckpointDir>,
    ) -> Result<Option<&'a CheckpointDir>, Unknown> {
        let known = self.text_step().zip(layout.settings).filter(|_| layout.both_trackers);
        let Some((reached, settings)) = known else { return Ok(None) };
        // Those versions write the settings after the trackers, so the state tracker must be that of the last with any.
        for last in found.rev().filter(|found| found.step <= reached) {
            let path = last.path.join(settings);
            match reading::entry(&path) {
                Reading::Absent => continue,
                Reading::Unknown(unknown) if unknown.is_transient => return Err(unknown),
                _ if last.step == reached || !self.state_names(last)? => break,
                _ => {}
            }
            let yaml = without_zeros(&path).unless_transient()?.unwrap_or_default();
            return Ok(framework::settings_in(&String::from_utf8_lossy(&yaml)).async_save.then_some(last));
        }
        Ok(None)
    }

    /// What keeps a job from resuming from the checkpoint that the text tracker names.
    pub fn state_problem(&self, found: &CheckpointDir, is_required: bool, state_names_it: bool) -> Option<String> {
        match &self.state {
            None => (is_required && found.kind != CheckpointKind::Release).then(|| format!("{STATE} is missing")),
            Some(_) => (!state_names_it).then(|| format!("{STATE} is not that of step {}", found.step)),
        }
    }

    /// Why the text tracker names no checkpoint that is there.
    pub fn text_problem(&self) -> String {
        match (self.text_step(), &self.text) {
            (Some(step), _) => format!("{TEXT} names step {step}, which is not there"),
            (None, Some(_)) => format!("{TEXT} holds no step"),
            (None, None) => format!("{TEXT} is missing"),
        }
    }
}

/// Makes the trackers of `kind` name `target`, or removes them. Each is replaced whole.
pub fn point_at(
    folder: &CheckpointFolder,
    _: &Lock,
    kind: CheckpointKind,
    target: Option<&CheckpointDir>,
) -> Result<()> {
    if !folder.layout.tracked {
        return Ok(());
    }
    let home = folder.home_of(kind);
    let state = target.map(|found| without_zeros(&found.path.join(OWN_STATE)).known()).transpose()?.flatten();
    if let Some(found) = target.filter(|found| found.kind != CheckpointKind::Release && folder.layout.both_trackers)
        && state.as_ref().is_none_or(Vec::is_empty)
        && folder.is_on_a_network()
    {
        bail!(Unknown::implausible(&found.path.join(OWN_STATE), "it was there a moment ago"));
    }
    let text = target
        .map(|found| if found.kind == CheckpointKind::Release { RELEASE.to_owned() } else { found.step.to_string() });
    for (name, bytes) in [(STATE, state), (TEXT, text.map(String::into_bytes))] {
        let path = home.join(name);
        if read_small(&path).known().is_ok_and(|now| now == bytes) {
            continue;
        }
        let job = target.map(|found| network_fs::of_listed(&found.path, |path| fs::metadata(path))).transpose()?;
        let job = job.map(|entry| (entry.uid(), entry.gid()));
        let write = || match &bytes {
            Some(bytes) => replace_for(job, &path, bytes),
            None => network_fs::remove_file(&path),
        };
        moves::with_access(folder, &home, None, write).with_context(|| format!("cannot repair {}", path.display()))?;
    }
    Ok(())
}

/// The job will write the file in place, and may run as another user.
fn replace_for(job: Option<(u32, u32)>, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let other_user = job.filter(|(uid, _)| ![0, user::uid()].contains(uid));
    files::replace_durably(
        path,
        bytes,
        if other_user.is_some() && user::uid() != 0 { 0o666 } else { files::READABLE },
    )?;
    match other_user.filter(|_| user::uid() == 0) {
        Some((uid, gid)) => std::os::unix::fs::lchown(path, Some(uid), Some(gid)),
        None => Ok(()),
    }
}
