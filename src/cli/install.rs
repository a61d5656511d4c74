//! `trainctl install`

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::output;
use super::project::{Project, Selection};
use crate::config::{self, Config};
use crate::control::client;
use crate::error::Refusal;
use crate::store::Snapshot;
use crate::sys::{files, paths, user};
use crate::text;

const SHIPPED_BINARY: &str = "/usr/local/bin/trainctl";
const UNIT: (&str, &str) = ("trainctl@.service", include_str!("../../systemd/trainctl@.service"));
const TIMER: [(&str, &str); 2] = [
    ("trainctl-prune@.service", include_str!("../../systemd/trainctl-prune@.service")),
    ("trainctl-prune@.timer", include_str!("../../systemd/trainctl-prune@.timer")),
];
const NEEDRESTART: (&str, &str) =
    ("etc/needrestart/conf.d/trainctl.conf", include_str!("../../systemd/needrestart.conf"));
const UNITS: &str = "etc/systemd/system";
const MARK: &str = "# Written by `trainctl install`, which replaces it.\n";
/// systemd's limit of 255, less the prefix and suffix.
const LONGEST_INSTANCE: usize = 230;
const RELOAD_WARNING: &str = "`systemctl daemon-reload` can take the GPUs from containers that are running, and so can a \
    `systemctl enable` without --no-reload. New units need no reload. For changed ones, reload while no job runs";

#[derive(clap::Args)]
pub struct Args {
    /// Prune from cron instead of a timer
    #[arg(long)]
    cron: bool,
    /// Write below this folder, to look at the files or copy them
    #[arg(long, value_name = "FOLDER", default_value = "/")]
    root: PathBuf,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    if selection.scratch || !selection.overrides.is_empty() {
        bail!(Refusal::Usage(
            "a unit reads the config as it is; put the keys in the file, and leave out --scratch".to_owned()
        ));
    }
    let project = Project::find(selection)?;
    let source = in_its_real_folder(&project.config_path);
    let snapshot = project.snapshot(&source, Vec::new(), Vec::new())?;
    let run = instances_path(&source);
    let (instance, binary) = (escape(run), client::executable()?);
    ensure!(instance.len() <= LONGEST_INSTANCE, "{} is too long for a unit's name; move the config", run.display());
    let (binary, source) = (plain(&binary)?, plain(&source)?);
    let owner = fs::metadata(project.real.private_dir()).or_else(|_| fs::metadata(source))?;

    let timer = TIMER.into_iter().filter(|_| !args.cron);
    let mut written: Vec<(String, String)> = timer
        .chain([UNIT])
        .map(|(name, unit)| (format!("{UNITS}/{name}"), unit.replace(SHIPPED_BINARY, &quote(binary))))
        .collect();
    written.push((
        format!("{UNITS}/trainctl@{instance}.service.d/10-run.conf"),
        drop_in(&snapshot, binary.into(), owner.uid())?,
    ));
    written.push((NEEDRESTART.0.to_owned(), NEEDRESTART.1.to_owned()));
    if args.cron {
        let line =
            text::shell_line(&[binary, "prune", "--quiet", "--config", source].map(str::to_owned)).replace('%', r"\%");
        // cron passes over a name with anything else in it.
        let name = instance.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_");
        let user = user::login_of(owner.uid()).unwrap_or_else(|| "root".to_owned());
        written.push((format!("etc/cron.d/trainctl-{name}"), format!("*/10 * * * * {user} {line}\n")));
    }
    let written: Vec<_> = written.into_iter().map(|(name, text)| (args.root.join(name), text)).collect();
    for (path, text) in &written {
        let is_ours = fs::read_to_string(path).map_or(true, |old| old.starts_with(MARK) || old == *text);
        ensure!(is_ours, "{} was not written by `trainctl install`; move it away", path.display());
    }
    for (path, text) in &written {
        let write = |folder| {
            fs::create_dir_all(folder)
                .and_then(|()| files::replace_durably(path, format!("{MARK}{text}").as_bytes(), files::READABLE))
        };
        path.parent()
            .map_or(Ok(()), write)
            .with_context(|| format!("cannot write {}; use sudo, or --root FOLDER", path.display()))?;
        output::note(format_args!("wrote {}", path.display()));
    }

    output::warn(RELOAD_WARNING);
    let is_roots_alone =
        |path: &Path| fs::metadata(path).is_ok_and(|entry| entry.uid() == 0 && entry.mode() & 0o022 == 0);
    if !Path::new(binary).ancestors().all(is_roots_alone) {
        output::warn(format_args!(
            "root will run {binary}, which another user can replace; copy it to {SHIPPED_BINARY}, and install from there"
        ));
    }
    if needs_the_shells_environment(&snapshot.config) {
        output::warn(
            "the unit has none of your shell's variables. Give programs by their full paths, and variables in job.env or with `systemctl edit`",
        );
    }
    let config = &snapshot.config;
    if !config.alert.is_empty() || config.heartbeat.is_some() || !config.download.is_empty() {
        output::warn(
            "if alerts or downloads need HTTPS_PROXY, HF_ENDPOINT or HF_TOKEN, give them to the unit: Environment= in another .conf file beside 10-run.conf",
        );
    }
    let units = [format!("trainctl@{instance}.service")]
        .into_iter()
        .chain((!args.cron).then(|| format!("trainctl-prune@{instance}.timer")));
    output::print(format_args!(
        "sudo systemctl enable --no-reload --now {}",
        text::shell_line(&units.collect::<Vec<_>>())
    ))
}

/// The file itself may be a link, and its paths are relative to where that lies.
fn in_its_real_folder(config: &Path) -> PathBuf {
    paths::resolve(super::project::folder_of(config)).join(config.file_name().unwrap_or_default())
}

/// The run's folder, or its config if that has a name of its own.
fn instances_path(source: &Path) -> &Path {
    source.parent().filter(|_| source.ends_with(config::FILE_NAME)).unwrap_or(source)
}

/// A supervisor that a command starts is outside the run's unit, where a shutdown does not wait for it.
pub fn note_an_idle_unit(config_path: &Path) {
    let unit = format!("trainctl@{}.service", escape(instances_path(&in_its_real_folder(config_path))));
    if Path::new("/").join(UNITS).join(format!("{unit}.d")).exists() {
        output::note(format_args!(
            "note: so that a shutdown waits for the save and a boot resumes, let its unit take over: sudo systemctl start {}",
            text::shell_word(&unit)
        ));
    }
}

fn needs_the_shells_environment(config: &Config) -> bool {
    config.docker.is_none() || !config.job.pass_env.is_empty()
}

fn drop_in(snapshot: &Snapshot, binary: PathBuf, uid: u32) -> Result<String> {
    let config = &snapshot.config;
    let mounts = config
        .docker
        .iter()
        .filter(|_| !config.is_remote())
        .flat_map(|docker| &docker.mounts)
        .map(|mount| &mount.source);
    let needed =
        [&binary, &config.workdir, &config.runtime_dir].into_iter().chain(&config.checkpoints.dir).chain(mounts);
    let needed =
        needed.map(|path| Ok(format!("RequiresMountsFor={}\n", quote(plain(path)?)))).collect::<Result<String>>()?;
    // systemd refuses a user that has no entry. trainctl then gives up root by itself.
    let user = user::login_of(uid).map(|name| format!("User={name}\n")).unwrap_or_default();
    let engine =
        snapshot.docker_host.iter().map(|host| format!("Environment={}\n", quote(&format!("DOCKER_HOST={host}"))));
    Ok(format!("[Unit]\n{needed}\n[Service]\n{user}{}", engine.collect::<String>()))
}

/// systemd and cron each unescape these in some settings and not in others.
fn plain(path: &Path) -> Result<&str> {
    let text = path
        .to_str()
        .filter(|text| !text.contains(|character: char| character.is_control() || "\"\\$".contains(character)));
    text.with_context(|| format!("a unit cannot name {}; rename it without quotes, backslashes and $", path.display()))
}

fn quote(word: &str) -> String {
    let word = word.replace('%', "%%");
    if word.contains([' ', '\'']) { format!("\"{word}\"") } else { word }
}

/// As `systemd-escape --path` does.
fn escape(path: &Path) -> String {
    let bytes = path.as_os_str().as_encoded_bytes().iter().skip(1).enumerate();
    let escaped = bytes.map(|(index, byte)| match char::from(*byte) {
        '/' => "-".to_owned(),
        plain if plain.is_ascii_alphanumeric() || ":_".contains(plain) || plain == '.' && index > 0 => {
            plain.to_string()
        }
        _ => format!("\\x{byte:02x}"),
    });
    Some(escaped.collect()).filter(|name: &String| !name.is_empty()).unwrap_or_else(|| "-".to_owned())
}
