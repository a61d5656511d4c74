//! `trainctl init`, which writes a first config for the user to edit.

use std::fs::File;
use std::io::{ErrorKind, Write};

use anyhow::{Context, Result, bail};

use super::output;
use super::project::Selection;
use crate::config::{self, FrameworkName};
use crate::domain::framework::{self, ConfigTemplate};
use crate::error::ExitError;
use crate::ops::config_file;

#[derive(clap::Args)]
pub struct Args {
    /// The run's name [default: the name of the config's folder]
    #[arg(long)]
    name: Option<String>,
    /// The framework that the training script uses
    #[arg(long, value_enum, default_value = "megatron-bridge")]
    framework: FrameworkName,
    /// The path of the training script
    #[arg(long, default_value = "pretrain.py")]
    script: String,
    /// Run the job in this Docker image [default: run it as plain processes]
    #[arg(long)]
    image: Option<String>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    if !selection.overrides.is_empty() {
        bail!(ExitError::Usage("`init` takes no --set; use its own options, then edit the file".to_owned()));
    }
    let path = std::path::absolute(selection.config.clone().unwrap_or_else(|| config::FILE_NAME.into()))?;
    let folder_name = config_file::folder_of(&path).file_name().map(|name| name.to_string_lossy().into_owned());
    let name = args.name.clone().or(folder_name).unwrap_or_else(|| "run".to_owned());
    let text = template(&name, args)?;
    // This rejects an invalid name or image before anything is written.
    config::parse(&text, &[]).map_err(ExitError::Usage)?;
    match File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!(ExitError::WrongState(format!(
                "{} exists and was left as it is; edit it, or pass -c with another name",
                path.display()
            )))
        }
        written => written.with_context(|| format!("cannot write {}", path.display()))?,
    }
    output::print(format_args!(
        "Wrote {}. Edit it, then run `trainctl check`; `trainctl start --dry-run` shows the launch.",
        path.display()
    ))
}

/// The text of the new config.
fn template(name: &str, args: &Args) -> Result<String> {
    let quoted = |text: &str| toml::Value::from(text).to_string();
    let framework = toml::Value::try_from(args.framework)?;
    let ConfigTemplate { args: job_args, rest } =
        framework::by_name(args.framework)?.config_template().map_err(|advice| ExitError::Usage(advice.to_owned()))?;
    let docker = match &args.image {
        Some(image) => format!(
            "[docker]\nimage = {}\n\
             mounts = []   # other folders that the job needs; workdir and the checkpoints are always mounted\n",
            quoted(image)
        ),
        None => "# [docker]\n# image = \"nvcr.io/nvidia/nemo:25.11\"\n".to_owned(),
    };
    Ok(format!(
        r#"name = {name}

[job]
framework = {framework}
script = {script}
args = [
  {job_args}
]
nproc_per_node = 8
freeze_code = true   # an automatic restart runs the code as it was at `start` or `restart`
# python = "python"
{rest}
{docker}
[stop]
signal = "SIGINT"   # the signal that makes the job save a checkpoint and exit

[checkpoints]
dir = "ckpt"
# keep_last = 3        # keep the newest 3; without a keep_* key, no checkpoint is ever deleted
# keep_every = 10000

# [data]               # tokenize and blend text before a launch; pass the result to the job in job.args
# sources = ["corpus/"]
# tokenizer = "tokenizer/"
"#,
        name = quoted(name),
        script = quoted(&args.script),
    ))
}
