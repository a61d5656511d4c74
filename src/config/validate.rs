//! Checks the rules that a config's types cannot express, and reports every broken rule at once.
//!
//! Most rules about a single table are in that table's `check` method. The rest are here.

use std::collections::HashSet;

use super::problems::Problems;
use super::{CommandLine, Config, FrameworkName, PatternsConfig, cluster, hooks, parent, placeholders, steering};

/// Fails with one line for each rule that `config` breaks.
pub fn check(config: &Config) -> Result<(), String> {
    let mut problems = Problems::default();
    problems.require(
        !config.name.trim().is_empty() && !config.name.contains(char::is_control),
        "`name` must be one line of text",
    );
    check_job_and_container(config, &mut problems);
    config.checkpoints.check(&mut problems);
    cluster::check(config, &mut problems);
    check_supervision(config, &mut problems);
    config.job.check_variable_names(&mut problems);
    if let Some(docker) = &config.docker {
        docker.check_ulimits(&mut problems);
    }
    config.job.patterns.check(&mut problems);
    check_prelaunch(config, &mut problems);
    hooks::check(config, &mut problems);
    parent::check(config, &mut problems);
    check_placeholders(config, &mut problems);
    problems.report_all()
}

fn check_job_and_container(config: &Config, problems: &mut Problems) {
    let job = &config.job;
    job.check_script_or_command(problems);
    problems.require(job.nproc_per_node != Some(0), "job.nproc_per_node must be 1 or more");
    if job.framework != FrameworkName::Generic && job.patterns != PatternsConfig::default() {
        problems.add("[job.patterns] needs job.framework = \"generic\"");
    }
    if let Some(docker) = &config.docker {
        docker.check(problems);
    }
    if job.save_on_signal {
        problems.require(
            job.framework == FrameworkName::Torchtitan && job.probe,
            "job.save_on_signal needs job.framework = \"torchtitan\", and job.probe on",
        );
    }
    problems
        .require(job.master_port != 0, "job.master_port cannot be 0, because every node must know the port beforehand");
    if let Some(docker) = &config.docker
        && docker.shm_size.is_some()
        && docker.ipc == "host"
    {
        problems.add("docker.shm_size has no effect with the host's IPC; remove it, or set docker.ipc = \"private\"");
    }
    if job.framework == FrameworkName::Generic && config.checkpoints.keeps_best_by_loss() {
        problems.require(
            job.patterns.validation_loss.is_some(),
            "checkpoints.keep_best needs job.patterns.validation_loss, to tell which is best",
        );
    }
}

/// The tables that say how a running job is watched and restarted.
fn check_supervision(config: &Config, problems: &mut Problems) {
    if let Some(metrics) = &config.metrics {
        metrics.check(problems);
    }
    config.watchdog.check(problems);
    steering::check(config, problems);
    for signature in &config.signature {
        signature.check(problems);
    }
    for alert in &config.alert {
        alert.check(problems);
    }
    if let Some(heartbeat) = &config.heartbeat {
        heartbeat.check(problems);
    }
}

fn check_prelaunch(config: &Config, problems: &mut Problems) {
    if let Some(data) = &config.data {
        data.check(problems);
        if config.continues_data() {
            problems.require(config.checkpoints.dir.is_some(), "data.on_change = \"continue\" needs checkpoints.dir");
            problems.require(
                config.job.is_megatron() && config.job.probe,
                "data.on_change = \"continue\" needs Megatron-Bridge or Megatron-LM as job.framework, and job.probe",
            );
        }
    }
    for problem in config.download.iter().flat_map(|download| download.problems()) {
        problems.add(problem);
    }
    for command in &config.prepare {
        command.check(problems);
    }
    for prewarm in &config.prewarm {
        prewarm.check(config, problems);
    }
    let mut seen = HashSet::new();
    if let Some(name) = config.prepare.iter().map(|command| &command.name).find(|name| !seen.insert(*name)) {
        problems.add(format!("two [[prepare]] commands are named `{name}`; rename one"));
    }
}

/// Expands the placeholders of every command, to find those that are misspelt or have no value.
fn check_placeholders(config: &Config, problems: &mut Problems) {
    let prepare_args = config.prepare.iter().flat_map(|prepare| &prepare.command);
    let prewarm_args = config.prewarm.iter().flat_map(|prewarm| &prewarm.command);
    if prepare_args.clone().any(|arg| arg.0.contains("{{data.")) {
        problems.add("a [[prepare]] command runs before the data is prepared, so it cannot take {{data.*}}");
    }
    for arg in prepare_args.chain(prewarm_args) {
        if let Err(problem) = placeholders::text(config, &arg.0) {
            problems.add(problem);
        }
    }
    if let Err(problem) = CommandLine::of(config) {
        problems.add(problem);
    }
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
