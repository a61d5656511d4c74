//! Checkpoint folders made by hand, in each of the layouts that the trainers write.

mod health;
mod owner;
mod prune;
mod resume;
mod scan;

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use super::checksums::{self, Pass, Verdict};
use super::shards::tests::metadata;
use super::trackers::{STATE, TEXT};
use super::*;
use crate::config::FrameworkName::{self, Generic, MegatronBridge, MegatronLm};
use crate::config::{CheckpointsConfig, JobConfig};
use crate::domain::health::Health::{self, Complete, Corrupt, Incomplete, Writing};

const SHARD: &str = "__0_0.distcp";
const LIVE: JobActivity =
    JobActivity { live: true, logs: Vec::new(), loading: None, stopped_at: None, finished: None, named: Vec::new() };

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Bridge,
    /// Before 0.8: `common.pt`, and the trackers before the settings.
    OldBridge,
    FsdpDtensor,
    TorchDist,
    Legacy,
}

impl Format {
    fn framework(self) -> FrameworkName {
        if matches!(self, Self::TorchDist | Self::Legacy) { MegatronLm } else { MegatronBridge }
    }

    /// In the order in which a save writes them, from the folder that holds the checkpoint.
    fn files(self, step: u64) -> Vec<(String, Vec<u8>)> {
        let own = |name: &str, bytes: &[u8]| (format!("iter_{step:07}/{name}"), bytes.to_vec());
        let shards = |keys: &str| {
            let described = [metadata(&[(SHARD, 0, 100), ("__1_0.distcp", 0, 50)]), keys.into()].concat();
            vec![own(SHARD, &[7; 100]), own("__1_0.distcp", &[8; 50]), own(".metadata", &described)]
        };
        let settings = |format: &str| {
            vec![own(
                "run_config.yaml",
                format!("checkpoint:\n  ckpt_format: {format}\n  save_interval: 10\n").as_bytes(),
            )]
        };
        let state = format!("state {step}").into_bytes();
        let (backend, own_state) = (vec![own("metadata.json", b"{}")], vec![own("train_state.pt", &state)]);
        let text = vec![(TEXT.to_owned(), step.to_string().into_bytes())];
        let trackers = [vec![(STATE.to_owned(), state)], text.clone()].concat();
        let (new_keys, common) = ("rng_state/shard_0 common_state", vec![own("common.pt", b"args")]);
        match self {
            Self::Bridge => [shards(new_keys), backend, own_state, settings("torch_dist"), trackers].concat(),
            Self::OldBridge => {
                [common, shards("rng_state/shard_0"), backend, own_state, trackers, settings("torch_dist")].concat()
            }
            Self::FsdpDtensor => [shards(""), own_state, settings("fsdp_dtensor"), trackers].concat(),
            Self::TorchDist => [shards(new_keys), backend, text].concat(),
            Self::Legacy => {
                let ranks = ["mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt"];
                [ranks.map(|name| own(name, &[9; 100])).to_vec(), text].concat()
            }
        }
    }
}

const FORMATS: [Format; 5] =
    [Format::Bridge, Format::OldBridge, Format::FsdpDtensor, Format::TorchDist, Format::Legacy];

struct Disk {
    folder: CheckpointFolder,
    _root: TempDir,
}

impl Disk {
    fn empty(framework: FrameworkName) -> Self {
        let root = TempDir::new().unwrap();
        let [dir, state_dir] = ["ckpt", "ckpt.trainctl"].map(|name| root.path().canonicalize().unwrap().join(name));
        fs::create_dir(&dir).unwrap();
        let framework = crate::domain::framework::of(&JobConfig { framework, ..JobConfig::default() }).unwrap();
        Self { folder: CheckpointFolder::new(framework, dir, state_dir), _root: root }
    }

    fn with(format: Format, steps: &[u64]) -> Self {
        let disk = Self::empty(format.framework());
        steps.iter().for_each(|step| disk.save(format, "", *step));
        disk
    }

    fn bridge(steps: &[u64]) -> Self {
        Self::with(Format::Bridge, steps)
    }

    /// As Bridge before 0.5 leaves it, whose last save ended in the background when it had `reached` that step.
    fn overshot(steps: &[u64], reached: u64) -> Self {
        let disk = Self::with(Format::OldBridge, steps);
        for step in steps {
            disk.write(&format!("iter_{step:07}/run_config.yaml"), "checkpoint:\n  async_save: true\n");
        }
        disk.write(TEXT, reached.to_string());
        disk
    }

    fn save(&self, format: Format, home: &str, step: u64) {
        format.files(step).into_iter().for_each(|(name, bytes)| self.write(&format!("{home}{name}"), bytes));
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.dir.join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// `None` removes it.
    fn change(&self, name: &str, content: Option<&str>) {
        content.map_or_else(|| fs::remove_file(self.path(name)).unwrap(), |content| self.write(name, content));
    }

    fn set_modified(&self, name: &str, time: SystemTime) {
        fs::File::open(self.path(name)).unwrap().set_modified(time).unwrap();
    }

    /// Changes its bytes as a bad disk does, with the same size and time.
    fn rot(&self, step: u64) {
        let name = format!("iter_{step:07}/{SHARD}");
        let modified = self.path(&name).metadata().unwrap().modified().unwrap();
        self.write(&name, [0; 100]);
        self.set_modified(&name, modified);
    }

    /// A job whose log has these lines.
    fn logging(&self, lines: &str) -> JobActivity {
        self.write("../job.log", format!("{lines}\n"));
        JobActivity { logs: vec![self.path("../job.log")], ..LIVE }
    }

    fn catalog(&self) -> Catalog {
        Catalog::read(&self.folder, &JobActivity::default()).unwrap()
    }

    fn entry(&self, step: u64) -> CatalogEntry {
        self.catalog().entries.into_iter().find(|entry| entry.found.step == step).unwrap()
    }

    fn steps(&self) -> Vec<u64> {
        self.catalog().entries.iter().map(|entry| entry.found.step).collect()
    }

    fn healths(&self, activity: &JobActivity) -> Vec<Health> {
        Catalog::read(&self.folder, activity).unwrap().entries.iter().map(|entry| entry.facts.health).collect()
    }

    fn deep(&self, step: u64) -> Verdict {
        checksums::deep_pass(&self.folder, &self.entry(step).found, Pass::Compare, HashOptions::FULL).unwrap()
    }

    fn set_aside(&self) -> Vec<u64> {
        aside::batches(&self.folder).unwrap().iter().flat_map(|batch| &batch.items).map(|item| item.step).collect()
    }
}
