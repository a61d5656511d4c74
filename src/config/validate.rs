//! Rules that span keys. Every broken one is reported at once.

use regex::Regex;

use super::{
    AlertConfig, CheckpointsConfig, CommandLine, Config, DataConfig, DownloadConfig, FrameworkName, HeartbeatConfig,
    Patterns, PrepareCommand, SignatureConfig, placeholders,
};
use crate::text;

const ULIMITS: [&str; 15] = [
    "core",
    "cpu",
    "data",
    "fsize",
    "locks",
    "memlock",
    "msgqueue",
    "nice",
    "nofile",
    "nproc",
    "rss",
    "rtprio",
    "rttime",
    "sigpending",
    "stack",
];

pub fn check(config: &Config) -> Result<(), String> {
    let job = &config.job;
    let mut problems = Vec::new();
    let mut require = |holds: bool, problem: &str| problems.extend((!holds).then(|| problem.to_owned()));

    require(
        !config.name.trim().is_empty() && !config.name.contains(char::is_control),
        "`name` must be one line of text",
    );
    match (&job.script, &job.command) {
        (None, None) => {
            require(false, "[job] needs `script` (trainctl builds the torchrun line) or `command` (run as written)")
        }
        (Some(_), Some(_)) => require(false, "[job] has both `script` and `command`; remove one"),
        (Some(script), None) => require(!script.is_empty(), "job.script is empty; name the training script"),
        (None, Some(command)) => {
            require(!command.is_empty(), "job.command is empty; write it like [\"bash\", \"train.sh\"]");
            require(job.torchrun_args.is_empty(), "job.torchrun_args needs job.script; job.command is run as written");
        }
    }
    require(job.nproc_per_node != Some(0), "job.nproc_per_node must be 1 or more");
    require(
        job.framework == FrameworkName::Generic || job.patterns == Patterns::default(),
        "[job.patterns] needs job.framework = \"generic\"",
    );
    require(
        config.docker.as_ref().is_none_or(|docker| {
            docker.image.is_empty() == docker.container.is_some() && !docker.image.contains(char::is_whitespace)
        }),
        "docker.image must name an image, such as \"nvcr.io/nvidia/nemo:25.11\", or else docker.container a running container",
    );
    require(
        config.execs_in().is_none_or(|name| {
            !name.is_empty()
                && name.chars().all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character))
        }),
        "docker.container must be a name from `docker ps`",
    );
    require(
        config.docker.iter().filter(|docker| docker.container.is_some()).all(|docker| {
            docker.ulimits.is_empty()
                && docker.runtime.is_none()
                && docker.devices.is_none()
                && docker.entrypoint.is_none()
                && !docker.privileged
                && docker.cap_add.is_empty()
                && docker.security_opt.is_empty()
                && docker.group_add.is_empty()
                && docker.uts.is_none()
        }),
        "docker.container is used as it was created; remove ulimits, runtime, devices, entrypoint, privileged, cap_add, security_opt, group_add and uts",
    );
    require(
        config.docker.iter().flat_map(|docker| &docker.uts).all(|mode| mode == "host"),
        "docker.uts can only be \"host\"; leave it out for a name of the container's own",
    );
    require(
        !job.save_on_signal || job.framework == FrameworkName::Torchtitan && job.probe,
        "job.save_on_signal needs job.framework = \"torchtitan\", and job.probe on",
    );
    require(job.master_port != 0, "job.master_port must be a port that every node can be told beforehand");
    require(
        config.docker.as_ref().is_none_or(|docker| docker.shm_size.is_none() || docker.ipc != "host"),
        "docker.shm_size has no effect with the host's IPC; remove it, or set docker.ipc = \"private\"",
    );
    require(
        job.framework != FrameworkName::Generic
            || config.checkpoints.keep_best.is_none()
            || job.patterns.validation_loss.is_some(),
        "checkpoints.keep_best needs job.patterns.validation_loss, to tell which is best",
    );
    problems.extend(check_checkpoints(&config.checkpoints).err());
    problems.extend(super::cluster::problems(config));
    problems.extend(config.metrics.as_ref().and_then(super::MetricsConfig::problem));
    problems.extend(config.watchdog.problem());
    problems.extend(config.signature.iter().filter_map(SignatureConfig::problem));
    problems.extend(config.alert.iter().filter_map(AlertConfig::problem));
    problems.extend(config.heartbeat.iter().filter_map(HeartbeatConfig::problem));

    let bad_names = job.env.keys().chain(&job.pass_env).filter(|name| name.is_empty() || name.contains(['=', '\0']));
    // What follows an `=` may be a secret.
    problems.extend(bad_names.map(|name| {
        format!("`{}...` is not a variable's name; values go in job.env", name.split('=').next().unwrap_or_default())
    }));
    for name in
        config.docker.iter().flat_map(|docker| docker.ulimits.keys()).filter(|name| !ULIMITS.contains(&name.as_str()))
    {
        let nearest = text::nearest(name, ULIMITS).unwrap_or_default();
        problems.push(format!("docker.ulimits has no `{name}`. Did you mean `{nearest}`?"));
    }
    let patterns = &job.patterns;
    for (key, pattern) in [
        ("step", &patterns.step),
        ("loss", &patterns.loss),
        ("validation_loss", &patterns.validation_loss),
        ("checkpoint", &patterns.checkpoint),
    ] {
        match pattern.as_deref().map(Regex::new) {
            Some(Err(error)) => problems.push(format!("job.patterns.{key} is not a regular expression: {error}")),
            Some(Ok(regex)) if regex.captures_len() < 2 => {
                problems.push(format!("job.patterns.{key} needs parentheses around the number, as in 'step (\\d+)'"));
            }
            _ => {}
        }
    }
    let before_launch = (config.data.iter().flat_map(DataConfig::problems))
        .chain(config.download.iter().flat_map(DownloadConfig::problems))
        .chain(config.prepare.iter().flat_map(PrepareCommand::problems))
        .chain(
            config.prewarm.iter().flat_map(|prewarm| prewarm.problems(config.data.is_some(), config.has_a_recipe())),
        );
    problems.extend(before_launch.map(str::to_owned));
    let names: Vec<&String> = config.prepare.iter().map(|step| &step.name).collect();
    let twice = names.iter().enumerate().find(|(index, name)| names[..*index].contains(name));
    problems.extend(twice.map(|(_, name)| format!("two [[prepare]] steps are named `{name}`; rename one")));
    let steps = || config.prepare.iter().flat_map(|step| &step.command);
    if steps().any(|word| word.0.contains("{{data.")) {
        problems.push("a [[prepare]] step runs before the data is prepared, so it cannot take {{data.*}}".to_owned());
    }
    let words = steps().chain(config.prewarm.iter().flat_map(|prewarm| &prewarm.command));
    problems.extend(words.filter_map(|word| placeholders::text(config, &word.0).err()));
    problems.extend(CommandLine::of(config).err());
    if problems.is_empty() { Ok(()) } else { Err(problems.join("\n")) }
}

pub fn check_checkpoints(checkpoints: &CheckpointsConfig) -> Result<(), String> {
    let zeros = [
        ("keep_last", checkpoints.keep_last == Some(0)),
        ("keep_every", checkpoints.keep_every == Some(0)),
        ("keep_best", checkpoints.keep_best == Some(0)),
        ("keep_within", checkpoints.keep_within.is_some_and(|within| within.0.is_zero())),
    ];
    // Other tools read 0 as "keep all", and here it would mean the opposite.
    let zero = |(key, _)| format!("checkpoints.{key} must be more than 0; to do without it, leave it out");
    let mut problems: Vec<String> = zeros.into_iter().filter(|(_, is_zero)| *is_zero).map(zero).collect();
    if checkpoints.keep_at_most.is_some_and(|cap| cap.0 < 1000) {
        problems.push(
            "checkpoints.keep_at_most is a size, such as \"2TB\"; for a number of checkpoints use keep_last".to_owned(),
        );
    }
    if checkpoints.dir.is_none() && (checkpoints.prunes() || checkpoints.state_dir.is_some()) {
        problems.push("checkpoints.state_dir and the keep_* keys need checkpoints.dir".to_owned());
    }
    if problems.is_empty() { Ok(()) } else { Err(problems.join("\n")) }
}

#[cfg(test)]
mod tests {
    use crate::config::parse;

    #[test]
    fn every_problem_is_named_in_one_report() {
        let text = r#"
            name = ""
            [job]
            framework = "generic"
            args = ["{{checkpoint.dir}}"]
            pass_env = ["HF_TOKEN=hunter2"]
            patterns = { step = 'step \d+', loss = '(' }
            [docker]
            image = "i"
            ulimits = { memlok = 1 }
        "#;
        let report = parse(text, &[]).unwrap_err();
        for expected in [
            "`name`",
            "needs `script`",
            "HF_TOKEN",
            "`memlock`?",
            "parentheses",
            "patterns.loss",
            "{{checkpoints.dir}}",
        ] {
            assert!(report.contains(expected), "no {expected} in {report}");
        }
        assert!(!report.contains("hunter2"));
    }
}
