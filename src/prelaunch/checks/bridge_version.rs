//! Checks the config against the known limits of the installed version of Megatron-Bridge.

use super::Findings;
use crate::config::Config;
use crate::domain::framework::setting;
use crate::runtime::Variables;

/// `env` is the job's environment, and `version` is a version such as `0.5.1` or `0.8.0rc1`.
pub fn check(config: &Config, env: &Variables, version: &str, findings: &mut Findings) {
    let parts = version.split(|character: char| !character.is_ascii_digit());
    let numbers: Vec<u32> = parts.map_while(|part| part.parse().ok()).take(3).collect();

    if numbers < vec![0, 8] && config.job_mentions("train.exit_signal=SIG") && !config.job.probe {
        let number = config.stop.signal.number();
        findings
            .problems
            .push(format!("Megatron-Bridge {version} cannot take a signal's name; pass train.exit_signal={number}"));
    }

    let uses_fsdp = setting(config, "use_megatron_fsdp").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let has_one_connection = env.get("CUDA_DEVICE_MAX_CONNECTIONS").is_some_and(|count| count == "1");
    if numbers >= vec![0, 5, 1] && uses_fsdp && has_one_connection {
        findings.problems.push(format!(
            "Megatron-Bridge {version} refuses FSDP with CUDA_DEVICE_MAX_CONNECTIONS=1; unset it, or raise it"
        ));
    }

    if numbers <= vec![0, 5, 1] && !config.job.probe {
        findings.warnings.push(format!(
            "Megatron-Bridge {version} never installs its stop handler, so a stop waits for the next checkpoint; \
             turn job.probe on"
        ));
    }
}
