//! Warnings about what Megatron will do with the optimizer's state on a resume, judged from the job's command line.

use super::parse::{self, setting};
use crate::config::{Config, FrameworkName};

/// The argument that makes the job's framework resume without the optimizer's state.
fn drop_state_argument(config: &Config) -> Option<&'static str> {
    match config.job.framework {
        FrameworkName::MegatronBridge => Some("checkpoint.load_optim=false"),
        FrameworkName::MegatronLm => Some("--no-load-optim"),
        _ => None,
    }
}

fn drops_state(config: &Config) -> bool {
    setting(config, "load_optim").is_some_and(|value| value.eq_ignore_ascii_case("false"))
        || parse::command_line_words(config).any(|word| word == "--no-load-optim")
}

/// Warns if the command line drops the optimizer's state, since it would do so again at every restart.
pub fn dropped_state_warning(config: &Config) -> Option<String> {
    let argument = drop_state_argument(config)?;
    if !drops_state(config) {
        return None;
    }
    Some(format!(
        "with {argument}, every restart loses the optimizer's state. Once the job trains, remove it from job.args, \
         and run `trainctl restart --drop-args`"
    ))
}

/// Warns if the learning rate has changed while the optimizer's state, which holds the old rate, will be loaded.
/// Depending on its version, Megatron then fails to load the checkpoint or silently keeps the old rate.
pub fn changed_rate_warning(before: &Config, now: &Config) -> Option<String> {
    let argument = drop_state_argument(now)?;
    if drops_state(now) {
        return None;
    }
    let rate = |config, name| setting(config, name).and_then(parse::finite);
    let name = ["lr", "min_lr"].into_iter().find(|name| rate(before, name) != rate(now, name))?;
    Some(format!(
        "{name} has changed, and Megatron keeps the old one in the checkpoint: it may fail to load, or silently train \
         at the old rate. `-- {argument}` applies the new one, with the optimizer's moments reset"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(framework: &str, args: &str) -> Config {
        let args: Vec<&str> = args.split(' ').collect();
        crate::config::parse(
            &format!("name = 'n'\njob = {{ framework = '{framework}', script = 'a', args = {args:?} }}"),
            &[],
        )
        .unwrap()
    }

    #[test]
    fn a_new_rate_matters_only_where_megatron_loads_the_old_one() {
        let cases = [
            ("megatron-bridge", "optimizer.lr=1e-3", "optimizer.lr=0.001", false),
            ("megatron-bridge", "optimizer.lr=1e-3", "optimizer.lr=1e-3 optimizer.min_lr=0", true),
            ("megatron-bridge", "optimizer.lr=1e-3", "optimizer.lr=1e-4 checkpoint.load_optim=False", false),
            ("megatron-lm", "--lr 1e-3", "--lr=1e-4", true),
            ("megatron-lm", "--lr 1e-3", "--no-load-optim --lr 1e-4", false),
            ("torchtitan", "--lr 1e-3", "--lr 1e-4", false),
        ];
        for (framework, before, now, warns) in cases {
            let warning = changed_rate_warning(&config(framework, before), &config(framework, now));
            assert_eq!(warning.is_some(), warns, "{now}");
        }
    }
}
