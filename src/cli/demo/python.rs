//! Finds a Python that has PyTorch for the demo, or installs one in the user's cache folder.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, ensure};

use crate::cli::output;
use crate::sys::{files, lock};

/// How long to wait for another demo that is installing PyTorch.
const INSTALL_LOCK_TIMEOUT: Duration = Duration::from_secs(3600);

/// Returns the first Python on `PATH` that has PyTorch, or else the demo's own, which is installed on first use.
pub fn with_torch() -> Result<PathBuf> {
    let pythons = pythons_on_path();
    if let Some(python) = pythons.iter().find(|python| has_torch(python)) {
        output::note(format_args!("Using {}, which has PyTorch.", python.display()));
        return Ok(python.clone());
    }

    let folder = cache_dir()?.join("trainctl");
    let environment = folder.join("demo-python");
    files::create_private_dir(&folder)
        .with_context(|| format!("cannot create {}; set XDG_CACHE_HOME", folder.display()))?;
    let _lock = lock::acquire(&folder.join("demo-python.lock"), files::PRIVATE, INSTALL_LOCK_TIMEOUT)?;
    let python = environment.join("bin/python");
    if !has_torch(&python) {
        let base = pythons
            .first()
            .context("there is no python3 on PATH; install it, or use --image with an image that has PyTorch")?;
        install(base, &environment)?;
    }
    output::note(format_args!(
        "Using the demo's own Python in {}. It can be deleted at any time.",
        environment.display()
    ));
    Ok(python)
}

fn pythons_on_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .filter(|dir| dir.is_absolute())
        .flat_map(|dir| ["python3", "python"].map(|name| dir.join(name)))
        .filter(|python| python.is_file())
        .collect()
}

fn cache_dir() -> Result<PathBuf> {
    if let Some(dir) = env::var_os("XDG_CACHE_HOME").map(PathBuf::from)
        && dir.is_absolute()
    {
        return Ok(dir);
    }
    let home = env::home_dir().context("there is no home folder for PyTorch to go in; set XDG_CACHE_HOME")?;
    Ok(home.join(".cache"))
}

/// Whether `python` can run the demo. PyTorch's checkpoints need `numpy`, although PyTorch does not depend on it.
fn has_torch(python: &Path) -> bool {
    let mut check = Command::new(python);
    check.args(["-c", "import numpy, torch.distributed.checkpoint, torch.distributed.run"]).current_dir("/");
    check.stdin(Stdio::null()).output().is_ok_and(|output| output.status.success())
}

/// Makes a virtual environment with the Python at `base`, and installs PyTorch in it.
fn install(base: &Path, environment: &Path) -> Result<()> {
    output::note(format_args!(
        "No Python here has PyTorch, so the demo installs it, once, in {}.\n\
         That is a download of about 3 GB and takes about 6 GB of disk, since PyTorch comes with its CUDA libraries.",
        environment.display()
    ));
    ensure!(
        succeeds(Command::new(base).args(["-m", "venv", "--clear"]).arg(environment)),
        "{} cannot make an environment; install python3-venv, or use --image",
        base.display()
    );
    let python = environment.join("bin/python");
    let pip_install = ["-m", "pip", "install", "--no-cache-dir", "--disable-pip-version-check", "torch", "numpy"];
    ensure!(
        succeeds(Command::new(&python).args(pip_install)) && has_torch(&python),
        "pip could not install PyTorch; check the network and the free space, or use --image"
    );
    Ok(())
}

/// Runs `command` with all of its output on stderr.
fn succeeds(command: &mut Command) -> bool {
    command.stdin(Stdio::null()).stdout(io::stderr()).status().is_ok_and(|status| status.success())
}
