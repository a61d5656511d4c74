//! `trainctl init`

use std::fs::File;
use std::io::{ErrorKind, Write};

use anyhow::{Context, Result, bail};

use super::output;
use super::project::{self, Selection};
use crate::config::{self, FrameworkName};
use crate::domain::framework::{self, Sample};
use crate::error::Refusal;

#[derive(clap::Args)]
pub struct Args {
    /// The run's name [default: the folder's]
    #[arg(long)]
    name: Option<String>,
    #[arg(long, value_enum, default_value = "megatron-bridge")]
    framework: FrameworkName,
    /// The training script
    #[arg(long, default_value = "pretrain.py")]
    script: String,
    /// Run in this Docker image [default: as plain processes]
    #[arg(long)]
    image: Option<String>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    if !selection.overrides.is_empty() {
        bail!(Refusal::Usage("`init` takes no --set; use its own options, then edit the file".to_owned()));
    }
    let path = std::path::absolute(selection.config.clone().unwrap_or_else(|| config::FILE_NAME.into()))?;
    let folder_name = project::folder_of(&path).file_name().map(|name| name.to_string_lossy().into_owned());
    let text = template(&args.name.clone().or(folder_name).unwrap_or_else(|| "run".to_owned()), args)?;
    config::parse(&text, &[]).map_err(Refusal::Usage)?;
    match File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!(Refusal::WrongState(format!(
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

fn template(name: &str, args: &Args) -> Result<String> {
    let quoted = |text: &str| toml::Value::from(text).to_string();
    let framework = toml::Value::try_from(args.framework)?;
    let Sample { args: job_args, rest } =
        framework::named(args.framework)?.sample().map_err(|instead| Refusal::Usage(instead.to_owned()))?;
    let docker = match &args.image {
        Some(image) => format!(
            "[docker]\nimage = {}\nmounts = []   # workdir and the checkpoints are mounted anyway\n",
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
# python = "python"
{rest}
{docker}
[stop]
signal = "SIGINT"   # the signal on which the job saves and exits

[checkpoints]
dir = "ckpt"
# keep_last = 3        # with no keep_* key, nothing is ever pruned
# keep_every = 10000

# [data]               # to tokenize and blend; job.args then takes the data's placeholders
# sources = ["corpus/"]
# tokenizer = "tokenizer/"
"#,
        name = quoted(name),
        script = quoted(&args.script),
    ))
}
