//! Installs a run's systemd service, and the timer or cron line that prunes its checkpoints.
//!
//! The unit files are templates that all runs share. Each run is an instance named after its path, with a drop-in file
//! for its user and its mounts.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::project::{Project, Selection};
use super::{Frontend, config_file};
use crate::config::{self, Config};
use crate::control::client;
use crate::error::ExitError;
use crate::store::Snapshot;
use crate::sys::{files, paths, user};
use crate::text;

/// A unit file's name and its text.
type Template = (&'static str, &'static str);

const SERVICE: Template = ("trainctl@.service", include_str!("../../systemd/trainctl@.service"));
const USER_SERVICE: Template = ("trainctl@.service", include_str!("../../systemd/user/trainctl@.service"));
const PRUNE_SERVICE: Template = ("trainctl-prune@.service", include_str!("../../systemd/trainctl-prune@.service"));
const PRUNE_TIMER: Template = ("trainctl-prune@.timer", include_str!("../../systemd/trainctl-prune@.timer"));
/// The path of the binary in the templates, which is replaced by the path of this binary.
const SHIPPED_BINARY: &str = "/usr/local/bin/trainctl";
const UNIT_DIR: &str = "etc/systemd/system";
const NEEDRESTART_PATH: &str = "etc/needrestart/conf.d/trainctl.conf";
const NEEDRESTART_TEXT: &str = include_str!("../../systemd/needrestart.conf");
/// The first line of every file that is written. A file without it is somebody else's, and is never replaced.
const HEADER: &str = "# Written by `trainctl install`, which replaces it.\n";
/// systemd's limit of 255 bytes for a unit's name, less the prefix and the suffix.
const MAX_INSTANCE_LENGTH: usize = 230;
const RELOAD_WARNING: &str = "`systemctl daemon-reload` can take the GPUs from containers that are running, and \
    so can a `systemctl enable` without --no-reload. New units need no reload. For changed ones, \
    reload while no job runs";

/// The options of `trainctl install`.
pub struct Options {
    /// Prunes from cron instead of from a systemd timer.
    pub cron: bool,
    /// Installs for the user's own systemd.
    pub user: bool,
    /// The folder that stands for `/`.
    pub root: PathBuf,
}

/// A file to install. Its path is relative to [`Options::root`].
struct SystemFile {
    path: String,
    text: String,
}

/// Writes the files, and returns the names of the units that the user should enable. It never calls `systemctl`.
pub fn install(selection: &Selection, options: &Options, frontend: &dyn Frontend) -> Result<Vec<String>> {
    if selection.scratch || !selection.overrides.is_empty() {
        bail!(ExitError::Usage(
            "the systemd service reads only the config file; put the keys in the file, and leave out --scratch"
                .to_owned()
        ));
    }
    let project = Project::find(selection)?;
    let source = with_resolved_folder(&project.config_path);
    let snapshot = project.snapshot(&source, Vec::new(), Vec::new())?;
    let run_path = instance_path(&source);
    let instance = escape_path(run_path);
    let binary = client::executable()?;
    ensure!(
        instance.len() <= MAX_INSTANCE_LENGTH,
        "{} is too long for a unit's name; move the config",
        run_path.display()
    );
    let binary = safe_text(&binary)?;
    let source = safe_text(&source)?;
    let owner_uid = fs::metadata(project.real.private_dir()).or_else(|_| fs::metadata(source))?.uid();

    let template_files = |folder: &str, templates: &[Template]| -> Vec<SystemFile> {
        let file = |(name, text): &Template| SystemFile {
            path: format!("{folder}/{name}"),
            text: text.replace(SHIPPED_BINARY, &quote(binary)),
        };
        templates.iter().map(file).collect()
    };
    let drop_ins = |folder: &str| format!("{folder}/trainctl@{instance}.service.d");
    let drop_in_file = |folder: &str, text| SystemFile { path: format!("{}/10-run.conf", drop_ins(folder)), text };
    if options.user {
        ensure!(owner_uid == user::uid(), "the run belongs to {}; run this as that user", user::name_of(owner_uid));
        let folder = user_unit_dir().context("HOME is not set, so your systemd's folder is unknown; set it")?;
        let folder = safe_text(&folder)?.trim_start_matches('/');
        let mut to_write = template_files(folder, &[PRUNE_SERVICE, PRUNE_TIMER, USER_SERVICE]);
        to_write.push(drop_in_file(folder, format!("[Service]\n{}", docker_host_line(&snapshot))));
        write_files(&options.root, &to_write, frontend)?;
        warn_of_user_service_limits(frontend);
        warn_of_missing_variables(&snapshot.config, &drop_ins(folder), frontend);
    } else {
        let templates: &[Template] = if options.cron { &[SERVICE] } else { &[PRUNE_SERVICE, PRUNE_TIMER, SERVICE] };
        let mut to_write = template_files(UNIT_DIR, templates);
        to_write.push(drop_in_file(UNIT_DIR, drop_in(&snapshot, Path::new(binary), owner_uid)?));
        to_write.push(SystemFile { path: NEEDRESTART_PATH.to_owned(), text: NEEDRESTART_TEXT.to_owned() });
        if options.cron {
            to_write.push(cron_file(&instance, binary, source, owner_uid));
        }
        write_files(&options.root, &to_write, frontend)?;
        warn_of_system_service_pitfalls(binary, frontend);
        warn_of_missing_variables(&snapshot.config, &drop_ins(UNIT_DIR), frontend);
    }

    let mut units = vec![format!("trainctl@{instance}.service")];
    if !options.cron {
        units.push(format!("trainctl-prune@{instance}.timer"));
    }
    Ok(units)
}

/// If the run has a service installed, suggests letting that take over. A supervisor that a command has started is
/// outside the service, so a shutdown does not wait for it.
pub(super) fn suggest_starting_service(config_path: &Path, frontend: &dyn Frontend) {
    let unit = format!("trainctl@{}.service", escape_path(instance_path(&with_resolved_folder(config_path))));
    if Path::new("/").join(UNIT_DIR).join(format!("{unit}.d")).exists() {
        frontend.note(&format!(
            "note: so that a shutdown waits for the save and a boot resumes, let its service take over: \
             sudo systemctl start {}",
            text::shell_word(&unit)
        ));
    } else if user_unit_dir().is_some_and(|folder| folder.join(format!("{unit}.d")).exists()) {
        let unit = text::shell_word(&unit);
        frontend
            .note(&format!("note: so that a boot resumes, let its service take over: systemctl --user start {unit}"));
    }
}

/// The folder in which a user's own systemd looks for units.
fn user_unit_dir() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")))?.join("systemd/user"))
}

/// Writes nothing if any of the files would replace one that trainctl did not write.
fn write_files(root: &Path, to_write: &[SystemFile], frontend: &dyn Frontend) -> Result<()> {
    for file in to_write {
        let path = root.join(&file.path);
        if let Ok(existing) = fs::read_to_string(&path) {
            let is_ours = existing.starts_with(HEADER) || existing == file.text;
            ensure!(is_ours, "{} was not written by `trainctl install`; move it away", path.display());
        }
    }
    for file in to_write {
        let path = root.join(&file.path);
        fs::create_dir_all(config_file::folder_of(&path))
            .and_then(|()| files::replace_durably(&path, format!("{HEADER}{}", file.text).as_bytes(), files::READABLE))
            .with_context(|| format!("cannot write {}; use sudo, --user or --root FOLDER", path.display()))?;
        frontend.note(&format!("wrote {}", path.display()));
    }
    Ok(())
}

fn warn_of_user_service_limits(frontend: &dyn Frontend) {
    // systemd-logind keeps a file for each user whose services run without a login.
    let lingers =
        user::login_of(user::uid()).is_some_and(|name| Path::new("/var/lib/systemd/linger").join(name).exists());
    if !lingers {
        frontend.warn(
            "your services run only while you are logged in. Your last logout will stop the run, and it will not \
             resume or prune until you log in again, even after a reboot. `loginctl enable-linger` changes that, if \
             you are allowed to run it",
        );
    }
    frontend.warn(
        "at a shutdown, your services get about two minutes, and Docker and network mounts do not wait for them. If \
         that cuts the save short, the run resumes from the checkpoint before. `sudo trainctl install` has no such \
         limit",
    );
}

fn warn_of_system_service_pitfalls(binary: &str, frontend: &dyn Frontend) {
    frontend.warn(RELOAD_WARNING);
    if !Path::new(binary).ancestors().all(is_writable_only_by_root) {
        frontend.warn(&format!(
            "root will run {binary}, which another user can replace; copy it to {SHIPPED_BINARY}, \
             and install from there"
        ));
    }
}

/// `drop_ins` is the folder of the run's own additions to the service.
fn warn_of_missing_variables(config: &Config, drop_ins: &str, frontend: &dyn Frontend) {
    let mut needed = config.job.pass_env.clone();
    let posts_alerts = config.alert.iter().any(|alert| alert.command.is_empty()) || config.heartbeat.is_some();
    if posts_alerts || !config.download.is_empty() {
        needed.push("any HTTPS_PROXY".to_owned());
    }
    if !config.download.is_empty() {
        needed.push("any HF_ENDPOINT or HF_TOKEN".to_owned());
    }
    if config.docker.is_none() {
        frontend.warn(
            "the systemd service has none of your shell's variables. Give programs by their full paths, \
             and the job's variables in job.env",
        );
    }
    if !needed.is_empty() {
        frontend.warn(&format!(
            "the service needs {}. Put them in a private file, and name that in /{drop_ins}/20-env.conf with the \
             lines `[Service]` and `EnvironmentFile=PATH`",
            needed.join(", ")
        ));
    }
}

fn is_writable_only_by_root(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|entry| entry.uid() == 0 && entry.mode() & 0o022 == 0)
}

/// The run's own settings for the service: the mounts that it needs, its user and its Docker engine.
fn drop_in(snapshot: &Snapshot, binary: &Path, owner_uid: u32) -> Result<String> {
    let config = &snapshot.config;
    let mut needed_paths = vec![binary, &config.workdir, &config.runtime_dir];
    if let Some(dir) = &config.checkpoints.dir {
        needed_paths.push(dir);
    }
    if let Some(docker) = &config.docker
        && !config.is_remote()
    {
        needed_paths.extend(docker.mounts.iter().map(|mount| mount.source.as_path()));
    }

    let mut text = "[Unit]\n".to_owned();
    for path in needed_paths {
        text += &format!("RequiresMountsFor={}\n", quote(safe_text(path)?));
    }
    text += "\n[Service]\n";
    // systemd refuses a user that has no passwd entry. The service then starts as root, and trainctl gives up root.
    if let Some(name) = user::login_of(owner_uid) {
        text += &format!("User={name}\n");
    }
    Ok(text + &docker_host_line(snapshot))
}

/// Makes the service use the Docker engine that this shell does. It is empty for the default engine.
fn docker_host_line(snapshot: &Snapshot) -> String {
    let line = |host| format!("Environment={}\n", quote(&format!("DOCKER_HOST={host}")));
    snapshot.docker_host.as_ref().map(line).unwrap_or_default()
}

/// A cron entry that prunes every ten minutes.
fn cron_file(instance: &str, binary: &str, source: &str, owner_uid: u32) -> SystemFile {
    let command = [binary, "prune", "--quiet", "--config", source].map(str::to_owned);
    let command = text::shell_line(&command).replace('%', r"\%");
    // cron skips a file whose name has any other character.
    let name = instance.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_");
    let user = user::login_of(owner_uid).unwrap_or_else(|| "root".to_owned());
    SystemFile { path: format!("etc/cron.d/trainctl-{name}"), text: format!("*/10 * * * * {user} {command}\n") }
}

/// Resolves links in the config's folder, but not the file itself: a linked config's paths are relative to the link.
fn with_resolved_folder(config_path: &Path) -> PathBuf {
    paths::resolve(config_file::folder_of(config_path)).join(config_path.file_name().unwrap_or_default())
}

/// The path that names the run's instance: its folder, or its config file if that is not called `trainctl.toml`.
fn instance_path(config_path: &Path) -> &Path {
    match config_path.parent() {
        Some(folder) if config_path.ends_with(config::FILE_NAME) => folder,
        _ => config_path,
    }
}

/// `path` as text. It refuses the characters that systemd and cron unescape in some settings but not in others.
fn safe_text(path: &Path) -> Result<&str> {
    let is_unsafe = |character: char| character.is_control() || "\"\\$".contains(character);
    match path.to_str() {
        Some(text) if !text.contains(is_unsafe) => Ok(text),
        _ => bail!(
            "a systemd unit file cannot contain the path {}; rename it without quotes, backslashes and $",
            path.display()
        ),
    }
}

/// Quotes one word for a unit file.
fn quote(word: &str) -> String {
    let word = word.replace('%', "%%");
    if word.contains([' ', '\'']) { format!("\"{word}\"") } else { word }
}

/// Turns an absolute path into an instance name, as `systemd-escape --path` does.
fn escape_path(path: &Path) -> String {
    let mut name = String::new();
    for &byte in path.as_os_str().as_encoded_bytes().iter().skip(1) {
        match char::from(byte) {
            '/' => name.push('-'),
            '.' if !name.is_empty() => name.push('.'),
            plain if plain.is_ascii_alphanumeric() || ":_".contains(plain) => name.push(plain),
            _ => name += &format!("\\x{byte:02x}"),
        }
    }
    if name.is_empty() { "-".to_owned() } else { name }
}
