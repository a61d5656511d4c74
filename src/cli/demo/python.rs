//! Finds a Python that has PyTorch, or makes one.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, ensure};

use crate::cli::output;
use crate::sys::{files, lock};

pub fn with_torch() -> Result<PathBuf> {
    let search = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&search)
        .filter(|dir| dir.is_absolute())
        .flat_map(|dir| ["python3", "python"].map(|name| dir.join(name)));
    let pythons: Vec<PathBuf> = on_path.filter(|python| python.is_file()).collect();
    if let Some(python) = pythons.iter().find(|python| has_torch(python)) {
        output::note(format_args!("Using {}, which has PyTorch.", python.display()));
        return Ok(python.clone());
    }

    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|dir| dir.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = cache.context("there is no home folder for PyTorch to go in; set XDG_CACHE_HOME")?.join("trainctl");
    let environment = folder.join("demo-python");
    files::create_private_dir(&folder)
        .with_context(|| format!("cannot create {}; set XDG_CACHE_HOME", folder.display()))?;
    let _one_at_a_time = lock::acquire(&folder.join("demo-python.lock"), files::PRIVATE, Duration::from_secs(3600))?;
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

/// `numpy` is needed by torch's checkpoints, though torch does not depend on it.
fn has_torch(python: &Path) -> bool {
    let mut check = Command::new(python);
    check.args(["-c", "import numpy, torch.distributed.checkpoint, torch.distributed.run"]).current_dir("/");
    check.stdin(Stdio::null()).output().is_ok_and(|output| output.status.success())
}

fn install(base: &Path, environment: &Path) -> Result<()> {
    output::note(format_args!(
        "No Python here has PyTorch, so the demo installs it, once, in {}.\n\
         That is a download of about 3 GB and takes about 6 GB of disk, since PyTorch comes with its CUDA libraries.",
        environment.display()
    ));
    let succeeds = |command: &mut Command| {
        command.stdin(Stdio::null()).stdout(io::stderr()).status().is_ok_and(|status| status.success())
    };
    ensure!(
        succeeds(Command::new(base).args(["-m", "venv", "--clear"]).arg(environment)),
        "{} cannot make an environment; install python3-venv, or use --image",
        base.display()
    );
    let python = environment.join("bin/python");
    ensure!(
        succeeds(Command::new(&python).args([
            "-m",
            "pip",
            "install",
            "--no-cache-dir",
            "--disable-pip-version-check",
            "torch",
            "numpy"
        ])) && has_torch(&python),
        "pip could not install PyTorch; check the network and the free space, or use --image"
    );
    Ok(())
}
