//! Gathers the evidence on a job that has died: the end of its log, and the kernel's word.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::{Job, Node};
use crate::domain::failure::{Classifier, FailureClass, Finding};
use crate::domain::run::{self, Exit};
use crate::prelaunch::checks::devices;
use crate::shim::log;
use crate::sys::kernel;
use crate::sys::reading::{self, Unknown};

/// Every rank's traceback fits many times over.
const END_OF_THE_LOG: u64 = 8 << 20;
/// torchrun gives the other ranks 30 seconds, and large processes are slow to go.
const KILL_IS_RECENT: Duration = Duration::from_secs(90);
/// A GPU may fail a collective's whole timeout before the job does.
const XID_IS_RECENT: Duration = Duration::from_secs(3600);

/// The kernel's count of processes that it has killed for memory, and when that last grew.
#[derive(Default)]
pub struct MemoryKills(Option<u64>, Option<Instant>);

impl MemoryKills {
    pub fn look(&mut self) {
        let count = kernel::out_of_memory_kills();
        if std::mem::replace(&mut self.0, count).is_some_and(|before| Some(before) < count) {
            self.1 = Some(Instant::now());
        }
    }
}

impl Job {
    /// `None` if the config's own signatures are not valid.
    pub(super) fn classify(&self, node: &Node) -> Result<Option<Classifier<'_>>, Unknown> {
        let Ok(mut classifier) = Classifier::new(&*self.framework, &self.snapshot.config.signature) else {
            return Ok(None);
        };
        let length = reading::of(&node.log, |log| log.metadata()).unless_transient()?.map_or(0, |log| log.len());
        let from = length.saturating_sub(END_OF_THE_LOG);
        // Only some nodes log steps.
        if (from > 0 || self.nodes.len() > 1) && self.cursor.progress.training_began() {
            classifier.assume_training();
        }
        reading::of(&node.log, |log| log::read_lines(log, from, true, |it| classifier.read_line(it)))
            .unless_transient()?;
        Ok(Some(classifier))
    }

    /// `None` for a job that left in good order.
    pub(super) fn post_mortem(&self, exit: &Exit) -> Result<Option<Finding>, Unknown> {
        let progress = &self.cursor.progress;
        if exit.not_started.is_some() || exit.code == Some(0) && progress.is_leaving() && !progress.launcher_failed {
            return Ok(None);
        }
        let at_fault = run::node_at_fault(&self.reports);
        let classifier = self.classify(&self.nodes[at_fault])?;
        let finding = classifier.map(|classifier| self.find_the_cause(exit, at_fault, classifier)).transpose()?;
        finding.map(|finding| self.leave_a_memory_error_to_the_driver(finding)).transpose()
    }

    /// A job's log reads the same whether a memory error was contained or not, and the Xid that tells is mostly out of
    /// sight. The next launch asks the driver whether the GPU needs a reset, so where it cannot ask, there is
    /// none without a spare host.
    fn leave_a_memory_error_to_the_driver(&self, finding: Finding) -> Result<Finding, Unknown> {
        let config = &self.snapshot.config;
        let is_settled = finding.evidence.iter().any(|line| line.contains("Xid"))
            || config.signature.iter().any(|own| own.class == finding.class.to_string());
        if finding.class != FailureClass::GpuEcc || is_settled || devices::are_checked(config) || self.has_a_spare()? {
            return Ok(finding);
        }
        Ok(Finding { retry: false, remedy: FailureClass::GpuEcc.finding().remedy, ..finding })
    }

    fn find_the_cause(&self, exit: &Exit, index: usize, mut classifier: Classifier<'_>) -> Result<Finding, Unknown> {
        let (node, report, config) = (&self.nodes[index], &self.reports[index], &self.snapshot.config);
        let mut by_the_log = classifier.conclude(true);
        // That host's kernel is out of sight.
        if node.is_remote {
            if report.is_lost() && !by_the_log.is_specific {
                let evidence = vec![format!("node {} was lost, and left no exit record", report.name)];
                by_the_log = Finding { evidence, ..FailureClass::Sigkill.finding() };
            }
            by_the_log.retry |= by_the_log.class.is_a_hardware_fault() && self.has_a_spare()?;
        }
        if exit.rebooted || node.is_remote {
            return Ok(by_the_log);
        }

        let was_killed = (by_the_log.class == FailureClass::Sigkill || exit.is_by_sigkill())
            && !self.has_been_killed.load(Ordering::Relaxed);
        let life = Duration::try_from(Timestamp::now().duration_since(self.began)).unwrap_or_default();
        // The kernel does not say whose GPU it was.
        let has_every_gpu = devices::has_all(config);
        let is_of_this_job = |(age, text): &(Duration, String)| match text.contains("NVRM") {
            true => has_every_gpu && *age < life.min(XID_IS_RECENT),
            false => was_killed && *age < life.min(KILL_IS_RECENT) && text.contains("Killed process"),
        };
        let messages: Vec<_> = kernel::messages().into_iter().filter(is_of_this_job).collect();
        messages.iter().for_each(|(_, text)| classifier.take_in(text));
        let finding = classifier.conclude(true);
        if was_killed && !finding.is_specific && self.memory_kills.1.is_some_and(|at| at.elapsed() < KILL_IS_RECENT) {
            let evidence =
                [finding.evidence, vec!["the kernel had just killed a process for memory".to_owned()]].concat();
            return Ok(Finding { evidence, is_specific: true, ..FailureClass::HostOom.finding() });
        }
        Ok(finding)
    }
}
