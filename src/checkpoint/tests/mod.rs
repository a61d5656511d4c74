//! Tests on real folders. This file has the fixture, which writes small checkpoints in each format that Megatron uses.

mod health;
mod owner;
mod prune;
mod resume;
mod scan;

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use super::checksums::{self, HashMode, HashOutcome};
use super::inspect::shards::tests::metadata;
use super::trackers::{STATE_TRACKER, TEXT_TRACKER};
use super::*;
use crate::config::FrameworkName::{self, Generic, MegatronBridge, MegatronLm};
use crate::config::{CheckpointsConfig, JobConfig};
use crate::domain::health::Health::{self, Complete, Corrupt, Incomplete, Writing};

const SHARD: &str = "__0_0.distcp";
const RUNNING_JOB: JobActivity = JobActivity {
    is_running: true,
    logs: Vec::new(),
    loading: None,
    stopped_at: None,
    finished: None,
    named_entries: Vec::new(),
};

/// A set of files that a save consists of. `TorchDist` and `Legacy` are Megatron-LM's, and the others are Bridge's.
#[derive(Clone, Copy, Debug, PartialEq)]
enum SaveFormat {
    Bridge,
    /// Bridge before 0.8, which writes `common.pt`, and writes the tracker files before the settings.
    OldBridge,
    FsdpDtensor,
    TorchDist,
    Legacy,
}

impl SaveFormat {
    fn framework(self) -> FrameworkName {
        if matches!(self, Self::TorchDist | Self::Legacy) { MegatronLm } else { MegatronBridge }
    }

    /// The path and contents of each file, in the order in which a save writes them. Paths are relative to the folder
    /// that holds the checkpoint.
    fn files(self, step: u64) -> Vec<(String, Vec<u8>)> {
        let file = |name: &str, bytes: &[u8]| (format!("iter_{step:07}/{name}"), bytes.to_vec());
        let shards = |keys: &str| {
            let described = [metadata(&[(SHARD, 0, 100), ("__1_0.distcp", 0, 50)]), keys.into()].concat();
            vec![file(SHARD, &[7; 100]), file("__1_0.distcp", &[8; 50]), file(".metadata", &described)]
        };
        let settings = |format: &str| {
            vec![file(
                "run_config.yaml",
                format!("checkpoint:\n  ckpt_format: {format}\n  save_interval: 10\n").as_bytes(),
            )]
        };
        let state = format!("state {step}").into_bytes();
        let backend = vec![file("metadata.json", b"{}")];
        let train_state = vec![file("train_state.pt", &state)];
        let text = vec![(TEXT_TRACKER.to_owned(), step.to_string().into_bytes())];
        let trackers = [vec![(STATE_TRACKER.to_owned(), state)], text.clone()].concat();
        let new_keys = "rng_state/shard_0 common_state";
        let common = vec![file("common.pt", b"args")];
        match self {
            Self::Bridge => [shards(new_keys), backend, train_state, settings("torch_dist"), trackers].concat(),
            Self::OldBridge => {
                [common, shards("rng_state/shard_0"), backend, train_state, trackers, settings("torch_dist")].concat()
            }
            Self::FsdpDtensor => [shards(""), train_state, settings("fsdp_dtensor"), trackers].concat(),
            Self::TorchDist => [shards(new_keys), backend, text].concat(),
            Self::Legacy => {
                let ranks = ["mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt"];
                [ranks.map(|name| file(name, &[9; 100])).to_vec(), text].concat()
            }
        }
    }
}

const FORMATS: [SaveFormat; 5] =
    [SaveFormat::Bridge, SaveFormat::OldBridge, SaveFormat::FsdpDtensor, SaveFormat::TorchDist, SaveFormat::Legacy];

/// A temporary checkpoint folder.
struct TestFolder {
    folder: CheckpointFolder,
    _root: TempDir,
}

impl TestFolder {
    fn empty(framework: FrameworkName) -> Self {
        let root = TempDir::new().unwrap();
        let [dir, state_dir] = ["ckpt", "ckpt.trainctl"].map(|name| root.path().canonicalize().unwrap().join(name));
        fs::create_dir(&dir).unwrap();
        let framework = crate::domain::framework::for_job(&JobConfig { framework, ..JobConfig::default() }).unwrap();
        Self { folder: CheckpointFolder::new(framework, dir, state_dir), _root: root }
    }

    fn with(format: SaveFormat, steps: &[u64]) -> Self {
        let fixture = Self::empty(format.framework());
        for step in steps {
            fixture.save(format, "", *step);
        }
        fixture
    }

    fn bridge(steps: &[u64]) -> Self {
        Self::with(SaveFormat::Bridge, steps)
    }

    /// The folder as Bridge before 0.5 leaves it, if its last asynchronous save ended when training had `reached` a
    /// later step.
    fn overshot(steps: &[u64], reached: u64) -> Self {
        let fixture = Self::with(SaveFormat::OldBridge, steps);
        for step in steps {
            fixture.write(&format!("iter_{step:07}/run_config.yaml"), "checkpoint:\n  async_save: true\n");
        }
        fixture.write(TEXT_TRACKER, reached.to_string());
        fixture
    }

    fn save(&self, format: SaveFormat, subfolder: &str, step: u64) {
        for (name, bytes) in format.files(step) {
            self.write(&format!("{subfolder}{name}"), bytes);
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.dir.join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// Replaces a file's content, or removes the file if `content` is `None`.
    fn change(&self, name: &str, content: Option<&str>) {
        match content {
            Some(content) => self.write(name, content),
            None => fs::remove_file(self.path(name)).unwrap(),
        }
    }

    fn set_modified(&self, name: &str, time: SystemTime) {
        fs::File::open(self.path(name)).unwrap().set_modified(time).unwrap();
    }

    /// Changes a shard's bytes as a failing disk does, keeping its size and modification time.
    fn corrupt_shard(&self, step: u64) {
        let name = format!("iter_{step:07}/{SHARD}");
        let modified = self.path(&name).metadata().unwrap().modified().unwrap();
        self.write(&name, [0; 100]);
        self.set_modified(&name, modified);
    }

    /// A running job whose log has these lines.
    fn job_with_log(&self, lines: &str) -> JobActivity {
        self.write("../job.log", format!("{lines}\n"));
        JobActivity { logs: vec![self.path("../job.log")], ..RUNNING_JOB }
    }

    fn catalog(&self) -> Catalog {
        Catalog::read(&self.folder, &JobActivity::default()).unwrap()
    }

    fn entry(&self, step: u64) -> CatalogEntry {
        self.catalog().entries.into_iter().find(|entry| entry.dir.step == step).unwrap()
    }

    fn steps(&self) -> Vec<u64> {
        self.catalog().entries.iter().map(|entry| entry.dir.step).collect()
    }

    fn health_of_each(&self, activity: &JobActivity) -> Vec<Health> {
        Catalog::read(&self.folder, activity).unwrap().entries.iter().map(|entry| entry.facts.health).collect()
    }

    fn hash(&self, step: u64) -> HashOutcome {
        checksums::hash_checkpoint(&self.folder, &self.entry(step).dir, HashMode::Compare, HashOptions::FULL_SPEED)
            .unwrap()
    }

    fn set_aside_steps(&self) -> Vec<u64> {
        aside::list_groups(&self.folder).unwrap().iter().flat_map(|group| &group.items).map(|item| item.step).collect()
    }
}
