//! What Megatron does with the optimizer's state on a resume, as far as the job's line shows.

use super::words::{self, setting};
use crate::config::{Config, FrameworkName};

/// The argument that has a launch leave the state out.
fn way_to_drop(config: &Config) -> Option<&'static str> {
    match config.job.framework {
        FrameworkName::MegatronBridge => Some("checkpoint.load_optim=false"),
        FrameworkName::MegatronLm => Some("--no-load-optim"),
        _ => None,
    }
}

fn is_dropped(config: &Config) -> bool {
    setting(config, "load_optim").is_some_and(|value| value.eq_ignore_ascii_case("false"))
        || words::of_the_line(config).any(|word| word == "--no-load-optim")
}

pub fn warning_of_a_drop(config: &Config) -> Option<String> {
    let argument = way_to_drop(config).filter(|_| is_dropped(config))?;
    Some(format!(
        "with {argument}, every restart loses the optimizer's state. Once the job trains, remove it from job.args, \
         and run `trainctl restart --drop-args`"
    ))
}

/// The rate is part of that state. By its version, Megatron then fails to load it, or silently keeps the old rate.
pub fn warning_of_a_new_rate(before: &Config, now: &Config) -> Option<String> {
    let argument = way_to_drop(now).filter(|_| !is_dropped(now))?;
    let rate = |config, name| setting(config, name).and_then(words::finite);
    let name = ["lr", "min_lr"].into_iter().find(|name| rate(before, name) != rate(now, name))?;
    Some(format!(
        "{name} has changed, and Megatron keeps the old one in the checkpoint: it may fail to load, or silently train at \
         the old rate. `-- {argument}` applies the new one, with the optimizer's moments reset"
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
            let warning = warning_of_a_new_rate(&config(framework, before), &config(framework, now));
            assert_eq!(warning.is_some(), warns, "{now}");
        }
    }
}
