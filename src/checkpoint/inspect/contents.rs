//! Checks that a checkpoint has all of its files, and that none of them is truncated. There is one check for each
//! [`WeightsFormat`].

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fs, io};

use super::inventory::{CheckpointFile, Inventory};
use super::shards::{self, METADATA, Shards};
use crate::checkpoint::trackers::TRAIN_STATE;
use crate::domain::framework::{self, CheckpointLayout, DeclaredSettings, FindMissingFile, WeightsFormat};
use crate::domain::health::{CheckpointDir, CheckpointKind, Flaw};
use crate::sys::{mounts, network_fs};

/// The file in which megatron-core names its storage backend.
const MEGATRON_BACKEND: &str = "metadata.json";
/// The file in which Bridge saves the job's settings.
const MEGATRON_SETTINGS: &str = "run_config.yaml";
const MAX_SETTINGS_BYTES: u64 = 16 << 20;
/// In Megatron's legacy format, the name of each rank's folder begins with this.
const LEGACY_RANK_PREFIX: &str = "mp_rank_";
/// The file that a save in Hugging Face's format writes last.
const HUGGING_FACE_INDEX: &str = "model.safetensors.index.json";
/// The file that torchtitan's second checkpoint backend writes last.
const PICKLED_METADATA: &str = "metadata.pkl";

/// What a checkpoint that passed its check consists of.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// The checkpoint has a file that is written last, which shows that its save has finished. Otherwise nothing in it
    /// says whether more files are to come.
    pub sealed: bool,
    /// The files that hold the weights. A new save of the same step rewrites all of them.
    pub weights: BTreeSet<String>,
    /// The checkpoint has no training state, so a job cannot resume from it.
    pub is_model_only: bool,
    /// The UUID that PyTorch gave to the save.
    pub save_id: Option<String>,
    /// The settings that the job saved in the checkpoint.
    pub settings: DeclaredSettings,
}

/// Checks a checkpoint against the framework's layout. `logged_format` is Megatron's `ckpt_format`, if the job's log
/// has shown it.
pub fn verify(
    checkpoint: &CheckpointDir,
    inventory: &Inventory,
    layout: &CheckpointLayout,
    logged_format: Option<&str>,
) -> Result<Contents, Flaw> {
    let files: Vec<&CheckpointFile> =
        inventory.files.iter().filter(|file| layout.is_trainer_file(&file.name)).collect();
    let has_only_other_files = files.is_empty() && !inventory.files.is_empty();
    if inventory.has_a_mount || has_only_other_files || layout.must_be_a_folder && !inventory.is_a_folder {
        return Err(Flaw::Unrecognised);
    }
    // Converted weights were not written by a training job, so they lack its other files.
    let required = if checkpoint.kind == CheckpointKind::Release {
        Vec::new()
    } else {
        layout.required_files.iter().map(String::as_str).collect()
    };
    let verifier = Verifier { inventory, layout, files, required };
    let contents = match layout.weights {
        WeightsFormat::Megatron => verifier.megatron(logged_format)?,
        WeightsFormat::TorchDistributed { training_state_prefix } => match verifier.other_torch_backend() {
            Some(contents) => contents,
            None => verifier.torch_distributed(Some(training_state_prefix))?,
        },
        WeightsFormat::Files { .. } if verifier.has_shards() => verifier.torch_distributed(None)?,
        WeightsFormat::Files { find_missing } => verifier.plain_files(find_missing)?,
    };
    verifier.check_archives(&contents)?;
    Ok(contents)
}

/// Whether a file with this name begins with a header, and so cannot consist only of zeros.
pub fn is_never_zeros(name: &str) -> bool {
    is_torch_archive(name) || name.ends_with(".distcp") || name.ends_with(".safetensors") || name == METADATA
}

/// Whether the name is that of a file from `torch.save`.
fn is_torch_archive(name: &str) -> bool {
    [".pt", ".pth", ".ckpt"].iter().any(|extension| name.ends_with(extension))
}

/// What the checks of all formats work on.
struct Verifier<'a> {
    inventory: &'a Inventory,
    layout: &'a CheckpointLayout,
    /// The files that the trainer wrote.
    files: Vec<&'a CheckpointFile>,
    /// The names of the files that a save writes after the weights, in that order.
    required: Vec<&'a str>,
}

impl Verifier<'_> {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| file.name.as_str())
    }

    fn has(&self, name: &str) -> bool {
        self.inventory.get(name).is_some()
    }

    /// Whether this is a PyTorch distributed checkpoint, or the beginning of one.
    fn has_shards(&self) -> bool {
        self.names().any(|name| name == METADATA || name.ends_with(".distcp") && !name.contains('/'))
    }

    fn plain_files(&self, find_missing: Option<FindMissingFile>) -> Result<Contents, Flaw> {
        // A required name may be that of a folder, which the inventory does not list.
        for name in &self.required {
            if !network_fs::exists(&self.inventory.root.join(name))? {
                return Err(Flaw::Unfinished(format!("{name} is missing")));
            }
        }
        if self.inventory.bytes() == 0 {
            return Err(Flaw::Unfinished("it is empty".to_owned()));
        }
        if let Some(find_missing) = find_missing
            && let Some(name) = find_missing(&self.names().collect::<Vec<_>>())
        {
            self.inventory.confirm_missing(&name)?;
            return Err(Flaw::Unfinished(format!("{name} is missing")));
        }
        Ok(Contents {
            // If the framework has a tracker file, that is what it writes last.
            sealed: !self.layout.required_files.is_empty() && !self.layout.has_trackers(),
            weights: self.names().map(str::to_owned).collect(),
            ..Contents::default()
        })
    }

    fn torch_distributed(&self, training_state_prefix: Option<&str>) -> Result<Contents, Flaw> {
        self.require(METADATA)?;
        let shards = shards::verify(self.inventory, training_state_prefix)?;
        for name in &self.required {
            self.require(name)?;
        }
        Ok(contents_of(shards))
    }

    /// Recognises a finished save by a backend that writes no `.metadata`. Its files cannot be checked any further.
    fn other_torch_backend(&self) -> Option<Contents> {
        if self.has(METADATA) {
            return None;
        }
        let last_file = [HUGGING_FACE_INDEX, PICKLED_METADATA].into_iter().find(|name| self.has(name))?;
        let has_optimizer = last_file == PICKLED_METADATA && self.names().any(|name| name.contains("optim"));
        Some(Contents {
            sealed: true,
            weights: self.names().map(str::to_owned).collect(),
            is_model_only: !has_optimizer,
            ..Contents::default()
        })
    }

    fn megatron(&self, logged_format: Option<&str>) -> Result<Contents, Flaw> {
        let settings = self.inventory.get(MEGATRON_SETTINGS).map(read_settings).transpose()?;
        let format = match &settings {
            Some(settings) => Some(settings.format.as_deref().unwrap_or("torch_dist")),
            None => logged_format,
        };
        let is_legacy = !self.has_shards() && self.names().any(|name| name.starts_with(LEGACY_RANK_PREFIX));
        let contents = if is_legacy { self.megatron_legacy()? } else { self.megatron_distributed(format)? };
        Ok(Contents { settings: settings.unwrap_or_default(), ..contents })
    }

    /// A legacy checkpoint is never sealed, because only the tracker file shows that every rank has finished.
    fn megatron_legacy(&self) -> Result<Contents, Flaw> {
        // The ranks are counted by their folders, since a rank that died early leaves an empty one.
        let ranks = self.inventory.top_level_names.iter().filter(|name| name.starts_with(LEGACY_RANK_PREFIX));
        let weights: BTreeSet<String> = ranks.map(|rank| format!("{rank}/model_optim_rng.pt")).collect();
        for name in &weights {
            self.require_in_order(&[name])?;
        }
        Ok(Contents { weights, ..Contents::default() })
    }

    fn megatron_distributed(&self, format: Option<&str>) -> Result<Contents, Flaw> {
        if !self.has(METADATA) {
            // This always fails. The later files decide whether the checkpoint is unfinished or damaged.
            self.require_in_order(&[&[METADATA, MEGATRON_BACKEND], &self.required[..]].concat())?;
        }
        let shards = shards::verify(self.inventory, None)?;
        if shards.has_sharded_objects && !shards.has_common_state && !self.has("common.pt") {
            self.inventory.confirm_missing("common.pt")?;
            return Err(Flaw::Damaged("common.pt is missing".to_owned()));
        }
        let has_backend_file = match format {
            Some(format) => !["fsdp_dtensor", "torch_dcp"].contains(&format),
            None => shards.has_sharded_objects,
        };
        let mut last_files = self.required.clone();
        if has_backend_file {
            last_files.insert(0, MEGATRON_BACKEND);
        }
        self.require_in_order(&last_files)?;
        Ok(contents_of(shards))
    }

    /// Requires a file that may be empty, as a marker of completion often is.
    fn require(&self, name: &str) -> Result<(), Flaw> {
        if self.has(name) {
            return Ok(());
        }
        self.inventory.confirm_missing(name)?;
        Err(Flaw::Unfinished(format!("{name} is missing")))
    }

    /// Requires files that are not empty. A save writes them in the given order. So if one is missing and a later one
    /// is present, the checkpoint is damaged and not merely unfinished.
    fn require_in_order(&self, names: &[&str]) -> Result<(), Flaw> {
        let is_written = |name: &&str| self.inventory.get(name).is_some_and(|file| file.size > 0);
        let Some(index) = names.iter().position(|name| !is_written(name)) else { return Ok(()) };
        let name = names[index];
        self.inventory.confirm_missing(name)?;
        let why = format!("{name} is {}", if self.has(name) { "empty" } else { "missing" });
        Err(if names[index..].iter().any(is_written) { Flaw::Damaged(why) } else { Flaw::Unfinished(why) })
    }

    /// Checks that no file from `torch.save` is truncated.
    fn check_archives(&self, contents: &Contents) -> Result<(), Flaw> {
        for file in self.files.iter().filter(|file| is_torch_archive(&file.name)) {
            if self.is_truncated(file)? {
                let why = format!("{} is cut short", file.name);
                // Bridge writes its training state after the weights, so the job may have died while writing it.
                let was_complete = contents.sealed && file.name != TRAIN_STATE;
                return Err(if was_complete { Flaw::Damaged(why) } else { Flaw::Unfinished(why) });
            }
        }
        Ok(())
    }

    /// `torch.save` writes a zip archive, which is complete only if it ends with its central directory.
    fn is_truncated(&self, file: &CheckpointFile) -> Result<bool, Flaw> {
        const END_SIGNATURE: &[u8] = b"PK\x05\x06";
        const END_RECORD_BYTES: usize = 22;
        let ArchiveSample { bytes, is_zip } =
            match network_fs::read_listed(&file.path, |path| sample_archive(path, file.size)) {
                Ok(sample) => sample,
                Err(error) if error.is_transient => return Err(error.into()),
                // A file that only the job's user may read is given the benefit of the doubt.
                Err(_) => return Ok(false),
            };
        if bytes.is_empty() && file.size > 0 && !mounts::is_local(&file.path) {
            return Err(network_fs::short_read_error(&file.path).into());
        }
        let is_megatron_state = matches!(self.layout.weights, WeightsFormat::Megatron) && file.name == TRAIN_STATE;
        if (is_zip || is_megatron_state) && network_fs::are_suspect_zeros(&file.path, &bytes) {
            return Err(Flaw::Zeros(file.path.clone()));
        }
        Ok(is_zip
            && memchr::memmem::rfind(&bytes, END_SIGNATURE).is_none_or(|start| bytes.len() - start < END_RECORD_BYTES))
    }
}

/// The contents of a distributed checkpoint whose shards and required files have passed their checks.
fn contents_of(shards: Shards) -> Contents {
    Contents {
        sealed: true,
        weights: shards.names.into_iter().chain([METADATA.to_owned()]).collect(),
        is_model_only: shards.lacks_training_state,
        save_id: shards.save_id,
        settings: DeclaredSettings::default(),
    }
}

fn read_settings(file: &CheckpointFile) -> Result<DeclaredSettings, Flaw> {
    let bytes = network_fs::read_listed(&file.path, |path| network_fs::read_up_to(path, MAX_SETTINGS_BYTES))?;
    if network_fs::are_suspect_zeros(&file.path, &bytes) {
        return Err(Flaw::Zeros(file.path.clone()));
    }
    if bytes.last().is_some_and(|last| *last != b'\n') && file.size < MAX_SETTINGS_BYTES {
        return Err(Flaw::Unfinished(format!("{MEGATRON_SETTINGS} is cut short")));
    }
    Ok(framework::settings_in_yaml(&String::from_utf8_lossy(&bytes)))
}

/// The last KiB of a zip archive, or the first four bytes of any other file.
struct ArchiveSample {
    bytes: Vec<u8>,
    /// The file begins as a zip archive does, or is too short to show otherwise.
    is_zip: bool,
}

fn sample_archive(path: &Path, size: u64) -> io::Result<ArchiveSample> {
    const ZIP_SIGNATURE: &[u8] = b"PK\x03\x04";
    let file = fs::File::open(path)?;
    let mut bytes = vec![0; 1024];
    let mut filled = file.read_at(&mut bytes[..ZIP_SIGNATURE.len()], 0)?;
    let is_zip = ZIP_SIGNATURE.starts_with(&bytes[..filled]);
    if is_zip {
        filled = file.read_at(&mut bytes, size.saturating_sub(1024))?;
    }
    bytes.truncate(filled);
    if network_fs::are_suspect_zeros(path, &bytes) {
        // Drop the zeros from the page cache, so that the next read asks the server.
        network_fs::drop_cached_pages(&file);
    }
    Ok(ArchiveSample { bytes, is_zip })
}
