//! Hides what may be a secret, in a config that others will read.

use super::{Config, Scalar};
use crate::text;

impl Config {
    /// A copy that is fit for the journal: any variable may hold a secret.
    pub fn without_secrets(&self) -> Self {
        let mut config = self.clone();
        config.job.env.values_mut().for_each(|value| *value = Scalar(text::HIDDEN.to_owned()));
        for url in config.download.iter_mut().filter_map(|download| download.url.as_mut()) {
            if url.contains(['?', '@']) {
                text::HIDDEN.clone_into(url);
            }
        }
        for alert in &mut config.alert {
            let words = alert.command.iter_mut().skip(1).map(|word| &mut word.0);
            alert
                .url
                .iter_mut()
                .chain(&mut alert.secret)
                .chain(words)
                .for_each(|secret| text::HIDDEN.clone_into(secret));
        }
        config
            .heartbeat
            .iter_mut()
            .flat_map(|heartbeat| &mut heartbeat.url)
            .for_each(|url| text::HIDDEN.clone_into(url));
        for (name, value) in config.prewarm.iter_mut().flat_map(|prewarm| &mut prewarm.options) {
            if text::looks_secret(name, "") || value.is_table() {
                *value = text::HIDDEN.into();
            }
        }
        let job = &mut config.job;
        let steps = config.prepare.iter_mut().map(|step| &mut step.command);
        let of_slurm = config.slurm.iter_mut().flat_map(|slurm| [&mut slurm.sbatch_args, &mut slurm.srun_args]);
        let lines = job.command.iter_mut().chain([&mut job.args, &mut job.torchrun_args]).chain(of_slurm).chain(steps);
        lines.chain(config.prewarm.iter_mut().map(|prewarm| &mut prewarm.command)).for_each(|line| hide_secrets(line));
        config
    }
}

/// A word may be a whole line for a shell.
fn hide_secrets(line: &mut [Scalar]) {
    let mut follows_a_flag = false;
    let mut hide = |piece: &str| {
        let is_a_flag = piece.starts_with('-') && !piece.contains('=');
        let is_its_value =
            std::mem::replace(&mut follows_a_flag, is_a_flag && text::looks_secret(piece, "")) && !is_a_flag;
        match piece.split_once('=') {
            _ if is_its_value => text::HIDDEN.to_owned(),
            Some((name, value)) if text::looks_secret(name, value) => format!("{name}={}", text::HIDDEN),
            _ => piece.to_owned(),
        }
    };
    for word in line {
        word.0 = match word.0.split_once('=') {
            Some((name, value)) if !name.contains(' ') && text::looks_secret(name, value) => hide(&word.0),
            _ => word.0.split(' ').map(&mut hide).collect::<Vec<_>>().join(" "),
        };
    }
}
