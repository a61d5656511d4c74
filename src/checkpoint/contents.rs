//! Whether one checkpoint has all its files, each as long as it should be.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fs, io};

use super::inventory::{File, Inventory};
use super::shards::{self, METADATA};
use super::trackers::OWN_STATE;
use crate::domain::framework::{self, CheckpointLayout, DeclaredSettings};
use crate::domain::health::{CheckpointDir, CheckpointKind, Flaw};
use crate::sys::{mounts, network_fs};

const BACKEND: &str = "metadata.json";
const SETTINGS: &str = "run_config.yaml";
/// What a save in Hugging Face's format, or by torchtitan's second backend, writes last.
const EXPORT_INDEX: &str = "model.safetensors.index.json";
const OTHER_METADATA: &str = "metadata.pkl";
const LEGACY_RANK: &str = "mp_rank_";
const LARGEST_SETTINGS: u64 = 16 << 20;

#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// It has a file that is written last. Otherwise nothing in it says whether more is to come.
    pub sealed: bool,
    /// The files that every save writes anew.
    pub weights: BTreeSet<String>,
    pub is_the_model_alone: bool,
    pub save_id: Option<String>,
    pub settings: DeclaredSettings,
}

/// Whether the trainer wrote this file, and not its user or an export.
pub fn is_the_trainers(name: &str, layout: &CheckpointLayout) -> bool {
    match name.split_once('/') {
        _ if !layout.megatron => true,
        Some((top, _)) => top.starts_with(LEGACY_RANK) || ["..", "tokenizer", "modelopt_state"].contains(&top),
        None => {
            [METADATA, ".metadata.tmp", BACKEND, SETTINGS, "integrity.json", "common.pt", "train_state.pt"]
                .contains(&name)
                || name.ends_with(".distcp")
                || name.starts_with("train_dataloader_")
        }
    }
}

/// Whether torch wrote this file, which then begins with a header.
pub fn is_never_zeros(name: &str) -> bool {
    is_an_archive(name) || name.ends_with(".distcp") || name.ends_with(".safetensors") || name == METADATA
}

fn is_an_archive(name: &str) -> bool {
    [".pt", ".pth", ".ckpt"].iter().any(|ending| name.ends_with(ending))
}

/// `format` is Megatron's `ckpt_format`, where the job's log has shown it.
pub fn verify(
    found: &CheckpointDir,
    inventory: &Inventory,
    layout: &CheckpointLayout,
    format: Option<&str>,
) -> Result<Contents, Flaw> {
    let own = || inventory.files.iter().filter(|file| is_the_trainers(&file.name, layout));
    let has_others = own().count() < inventory.files.len();
    if inventory.has_a_mount || layout.megatron && (has_others && own().count() == 0 || !inventory.is_a_folder) {
        return Err(Flaw::Unrecognised);
    }
    let is_distributed =
        own().any(|file| file.name == METADATA || file.name.ends_with(".distcp") && !file.name.contains('/'));
    let is_legacy = layout.megatron && !is_distributed && own().any(|file| file.name.starts_with(LEGACY_RANK));
    let settings = inventory.get(SETTINGS).filter(|_| layout.megatron).map(read_settings).transpose()?;
    let format = settings.as_ref().map_or(format, |settings| settings.format.as_deref().or(Some("torch_dist")));
    let last_files = layout.files.iter().map(String::as_str).filter(|_| found.kind != CheckpointKind::Release);

    let is_another_mark = |name: &&str| {
        layout.training_state.is_some() && inventory.get(METADATA).is_none() && inventory.get(name).is_some()
    };
    let mut contents = Contents { settings: settings.clone().unwrap_or_default(), ..Contents::default() };
    if is_legacy {
        // Only the tracker shows that every rank has finished.
        contents.weights = legacy_weights(inventory);
        contents.weights.iter().try_for_each(|name| require(&[name], inventory, layout))?;
    } else if let Some(mark) = [EXPORT_INDEX, OTHER_METADATA].into_iter().find(is_another_mark) {
        let has_an_optimizer = mark == OTHER_METADATA && own().any(|file| file.name.contains("optim"));
        (contents.sealed, contents.is_the_model_alone) = (true, !has_an_optimizer);
        contents.weights = own().map(|file| file.name.clone()).collect();
    } else if is_distributed || layout.megatron || layout.training_state.is_some() {
        let after_metadata = || [BACKEND].into_iter().filter(|_| layout.megatron).chain(last_files.clone());
        if inventory.get(METADATA).is_none() {
            require(&[METADATA].into_iter().chain(after_metadata()).collect::<Vec<_>>(), inventory, layout)?;
        }
        let shards = shards::verify(inventory, layout.training_state)?;
        let has_backend =
            format.map_or(shards.is_megatron_cores, |format| !["fsdp_dtensor", "torch_dcp"].contains(&format));
        if layout.megatron
            && shards.is_megatron_cores
            && !shards.has_common_state
            && inventory.get("common.pt").is_none()
        {
            inventory.confirm_missing("common.pt")?;
            return Err(Flaw::Damaged("common.pt is missing".to_owned()));
        }
        // Without its settings, Bridge does not say which format it is.
        let is_due = |name: &&str| *name != BACKEND || has_backend || !layout.megatron;
        require(&after_metadata().filter(is_due).collect::<Vec<_>>(), inventory, layout)?;
        (contents.sealed, contents.save_id, contents.is_the_model_alone) = (true, shards.save_id, shards.lacks_the_key);
        contents.weights = shards.names.into_iter().chain([METADATA.to_owned()]).collect();
    } else {
        // The user's own marks of completion may be folders.
        for name in last_files.clone() {
            if !network_fs::exists(&found.path.join(name))? {
                return Err(Flaw::Unfinished(format!("{name} is missing")));
            }
        }
        if inventory.bytes() == 0 {
            return Err(Flaw::Unfinished("it is empty".to_owned()));
        }
        if let Some(name) =
            layout.missing_part.and_then(|find| find(&own().map(|file| file.name.as_str()).collect::<Vec<_>>()))
        {
            inventory.confirm_missing(&name)?;
            return Err(Flaw::Unfinished(format!("{name} is missing")));
        }
        // Where there is a tracker, that is what is written last.
        contents.sealed = !layout.files.is_empty() && !layout.tracked;
        contents.weights = own().map(|file| file.name.clone()).collect();
    }
    for file in own().filter(|file| is_an_archive(&file.name)) {
        if is_a_cut_archive(file, layout)? {
            let flaw = if contents.sealed && file.name != OWN_STATE { Flaw::Damaged } else { Flaw::Unfinished };
            return Err(flaw(format!("{} is cut short", file.name)));
        }
    }
    Ok(contents)
}

/// `names` are in the order in which a save writes them, so a gap before a later one is damage.
fn require(names: &[&str], inventory: &Inventory, layout: &CheckpointLayout) -> Result<(), Flaw> {
    // The user's own marks of completion are often empty.
    let is_there = |name: &&str| inventory.get(name).is_some_and(|file| file.size > 0 || !layout.megatron);
    let Some(gap) = names.iter().position(|name| !is_there(name)) else { return Ok(()) };
    inventory.confirm_missing(names[gap])?;
    let why = format!("{} is {}", names[gap], if inventory.get(names[gap]).is_some() { "empty" } else { "missing" });
    Err(if layout.megatron && names[gap..].iter().any(is_there) { Flaw::Damaged(why) } else { Flaw::Unfinished(why) })
}

/// From the folders, since a rank that died early leaves an empty one.
fn legacy_weights(inventory: &Inventory) -> BTreeSet<String> {
    let ranks = inventory.top_names.iter().filter(|name| name.starts_with(LEGACY_RANK));
    ranks.map(|rank| format!("{rank}/model_optim_rng.pt")).collect()
}

fn read_settings(file: &File) -> Result<DeclaredSettings, Flaw> {
    let bytes = network_fs::of_listed(&file.path, |path| network_fs::read_up_to(path, LARGEST_SETTINGS))?;
    if network_fs::are_doubtful_zeros(&file.path, &bytes) {
        return Err(Flaw::Zeros(file.path.clone()));
    }
    if bytes.last().is_some_and(|last| *last != b'\n') && file.size < LARGEST_SETTINGS {
        return Err(Flaw::Unfinished(format!("{SETTINGS} is cut short")));
    }
    Ok(framework::settings_in(&String::from_utf8_lossy(&bytes)))
}

/// `torch.save` writes a zip, whose directory comes last.
fn is_a_cut_archive(file: &File, layout: &CheckpointLayout) -> Result<bool, Flaw> {
    const MAGIC: &[u8] = b"PK\x03\x04";
    // The bytes that decide, and whether they are the end of a zip.
    let read = |path: &Path| -> io::Result<(Vec<u8>, bool)> {
        let (opened, mut bytes) = (fs::File::open(path)?, vec![0; 1024]);
        let mut filled = opened.read_at(&mut bytes[..MAGIC.len()], 0)?;
        let is_a_zip = MAGIC.starts_with(&bytes[..filled]);
        if is_a_zip {
            filled = opened.read_at(&mut bytes, file.size.saturating_sub(1024))?;
        }
        bytes.truncate(filled);
        if network_fs::are_doubtful_zeros(path, &bytes) {
            network_fs::forget(&opened);
        }
        Ok((bytes, is_a_zip))
    };
    let (bytes, is_a_zip) = match network_fs::of_listed(&file.path, read) {
        // A file that only the job's user may read is taken by its size.
        Err(unknown) if !unknown.is_transient => return Ok(false),
        read => read?,
    };
    if bytes.is_empty() && file.size > 0 && !mounts::is_local(&file.path) {
        return Err(network_fs::ends_early(&file.path).into());
    }
    let must_hold_something = is_a_zip || layout.megatron && file.name == OWN_STATE;
    if must_hold_something && network_fs::are_doubtful_zeros(&file.path, &bytes) {
        return Err(Flaw::Zeros(file.path.clone()));
    }
    Ok(is_a_zip && memchr::memmem::rfind(&bytes, b"PK\x05\x06").is_none_or(|end| bytes.len() - end < 22))
}
