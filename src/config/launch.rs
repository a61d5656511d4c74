//! The command line and environment that a config stands for. Nothing passes through a shell.

use std::collections::BTreeMap;

use super::placeholders::{self, CHECKPOINTS_DIR};
use super::{Accelerator, Config, PrewarmKind, Scalar};

const CANN_ENVIRONMENT: &str = "/usr/local/Ascend/ascend-toolkit/set_env.sh";
/// Ends what [`SOURCE`] says of a file that is not there.
pub const NO_SOURCE: &str = "; correct job.source";
/// Sources `$1`, which must not see the job's arguments as its own, and becomes the rest.
const SOURCE: &str = r#"_job=("${@:2}") _file=$1; set --; [ -r "$_file" ] || { echo "cannot read $_file; correct job.source" >&2; exit 127; }; . "$_file"; exec "${_job[@]}""#;

#[derive(Clone, Debug, PartialEq)]
pub struct CommandLine {
    pub argv: Vec<String>,
    /// The user's variables. See [`CommandLine::defaults`] for trainctl's own.
    pub env: BTreeMap<String, String>,
}

impl CommandLine {
    pub fn of(config: &Config) -> Result<Self, String> {
        let job = &config.job;
        let arguments = |words: &[Scalar]| {
            let expanded = words.iter().map(|word| placeholders::arguments(config, &word.0));
            expanded.collect::<Result<Vec<_>, _>>().map(|words| words.concat())
        };
        let mut argv = match &job.script {
            Some(script) => [torchrun(config), arguments(&job.torchrun_args)?, vec![script.clone()]].concat(),
            None => arguments(job.command.as_deref().unwrap_or_default())?,
        };
        argv.extend(arguments(&job.args)?);
        let usual = Vec::from_iter((job.accelerator == Accelerator::Ascend).then(|| CANN_ENVIRONMENT.to_owned()));
        let sources =
            job.source.as_ref().unwrap_or(&usual).iter().map(|file| config.workdir.join(file).display().to_string());
        argv.splice(..0, sources.flat_map(|file| ["bash", "-c", SOURCE, "bash", &file].map(str::to_owned)));
        let env = job.env.iter().map(|(name, value)| Ok((name.clone(), placeholders::text(config, &value.0)?)));
        Ok(Self { argv, env: env.collect::<Result<_, String>>()? })
    }

    /// Variables that the user's own override.
    pub fn defaults(config: &Config) -> BTreeMap<String, String> {
        let mut defaults = BTreeMap::from([
            // A stop reads the current step from the log.
            ("PYTHONUNBUFFERED".to_owned(), "1".to_owned()),
            // A backstop: if somebody does signal torchrun, it waits this long rather than 30 s.
            ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT".to_owned(), config.stop.timeout().as_secs().max(30).to_string()),
        ]);
        if config.job.save_on_signal {
            defaults.insert("TRAINCTL_SAVE_ON_SIGNAL".to_owned(), config.stop.signal.number().to_string());
        }
        // Ray would fold lines that differ only in their numbers.
        defaults.extend(config.ray.as_ref().map(|_| ("RAY_DEDUP_LOGS".to_owned(), "0".to_owned())));
        // A container's own home goes with it.
        let is_placed =
            |name: &&str| config.job.env.contains_key(*name) || config.job.pass_env.iter().any(|passed| passed == name);
        if config.docker.is_some()
            && config.prewarm.iter().any(|prewarm| prewarm.kind == PrewarmKind::HfDatasets)
            && !["HF_HOME", "XDG_CACHE_HOME"].iter().any(is_placed)
        {
            let cache = config.workdir.join(".cache/huggingface/datasets");
            defaults.insert("HF_DATASETS_CACHE".to_owned(), cache.display().to_string());
        }
        defaults
    }

    pub fn takes_checkpoints_dir(config: &Config) -> bool {
        let job = &config.job;
        let words: Vec<&str> = job.command.iter().flatten().chain(&job.args).map(|word| word.0.as_str()).collect();
        let saves_to = |(index, word): (usize, &&str)| match word.trim_start_matches('+').split_once('=') {
            Some(("checkpoint.save" | "--save", _)) => Some(index),
            _ => (*word == "--save").then_some(index + 1),
        };
        // It is not enough that the job loads from there.
        match words.iter().enumerate().filter_map(saves_to).next_back() {
            Some(index) => words.get(index).is_some_and(|word| word.contains(CHECKPOINTS_DIR)),
            None => {
                let env = job.env.iter().map(|(name, value)| (name.as_str(), value.0.as_str()));
                let flags = std::iter::once("").chain(words.iter().copied());
                let named = flags.zip(&words).map(|(flag, word)| word.split_once('=').unwrap_or((flag, word)));
                let loads =
                    |name: &str| ["load", "pretrained", "resume"].iter().any(|mark| name.to_lowercase().contains(mark));
                named.chain(env).any(|(name, value)| value.contains(CHECKPOINTS_DIR) && !loads(name))
            }
        }
    }
}

fn torchrun(config: &Config) -> Vec<String> {
    let job = &config.job;
    let mut argv = vec![job.python().to_owned(), "-m".into(), "torch.distributed.run".into()];
    let sets_rendezvous =
        |word: &Scalar| ["--rdzv", "--master", "--standalone", "--nnodes"].iter().any(|flag| word.0.starts_with(flag));
    // Several nodes find each other by variables, which torchrun takes for its options.
    if config.node_count() == 1 && !job.torchrun_args.iter().any(sets_rendezvous) {
        // A free port on loopback: two runs cannot collide, and the host's name need not resolve.
        argv.extend(["--standalone".into(), "--local-addr=127.0.0.1".into()]);
    }
    argv.push(format!("--nproc-per-node={}", job.nproc_per_node.unwrap_or(1)));
    argv
}

#[cfg(test)]
mod tests {
    use super::*;

    fn argv(job: &str, dir: &str) -> Vec<String> {
        let config =
            crate::config::parse(&format!("name = 'n'\n[checkpoints]\ndir = \"{dir}\"\n[job]\n{job}"), &[]).unwrap();
        CommandLine::of(&config).unwrap().argv
    }

    #[test]
    fn a_script_gets_a_torchrun_line() {
        let line =
            argv("script = 'a.py'\nnproc_per_node = 8\nargs = ['--save', '{{checkpoints.dir}}', '{{ role }}']", "/c");
        let expected = "python -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=8 a.py --save /c {{ role }}";
        assert_eq!(line.join(" "), expected);
    }

    #[test]
    fn a_sourced_file_sets_variables_and_sees_no_argument() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "export SEEN=$#; false").unwrap();
        let job =
            format!("command = ['sh', '-c', 'echo $SEEN \"$0\"', '$(id) *']\nsource = ['{}']", file.path().display());
        let line = argv(&job, "/c");
        assert_eq!(std::process::Command::new(&line[0]).args(&line[1..]).output().unwrap().stdout, b"0 $(id) *\n");
    }

    #[test]
    fn the_users_rendezvous_replaces_ours() {
        assert!(
            !argv("script = 'a.py'\ntorchrun_args = ['--master-port=29511']", "/c")
                .contains(&"--standalone".to_owned())
        );
    }

    #[test]
    fn a_job_that_only_loads_from_the_folder_does_not_take_it() {
        let takes = |args: &str| {
            let text = format!("name = 'n'\n[checkpoints]\ndir = 'c'\n[job]\nscript = 'a.py'\nargs = {args}");
            CommandLine::takes_checkpoints_dir(&crate::config::parse(&text.replace('D', CHECKPOINTS_DIR), &[]).unwrap())
        };
        assert!(["['D']", "['--out', 'D', '--load', 'D']", "['checkpoint.save=D']"].into_iter().all(takes));
        assert!(!["['checkpoint.load=D']", "['--load', 'D']", "['--save', 'x', 'D']"].into_iter().any(takes));
    }

    #[test]
    fn only_hydra_overrides_are_quoted() {
        let line =
            argv("command = ['x', 'checkpoint.save={{checkpoints.dir}}', '--save={{checkpoints.dir}}']", "/训练 it's");
        assert_eq!(line[1..], [r"checkpoint.save='/训练 it\'s'", "--save=/训练 it's"]);
    }
}
