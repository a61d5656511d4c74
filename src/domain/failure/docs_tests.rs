//! Generates `docs/reference/failure-classes.md` from the doc comments and the policies of [`FailureClass`].

use strum::{EnumMessage, IntoEnumIterator};

use super::{FailureClass, RetryCondition};
use crate::config::docs_tests::generated_page::{self, list_item, paragraph};

#[test]
fn the_docs_describe_every_class() {
    let mut page = String::new();
    for class in FailureClass::iter().filter(|class| !matches!(class, FailureClass::Custom(_))) {
        let meaning = class.get_documentation().unwrap_or_else(|| panic!("`{class}` needs a doc comment"));
        page += &format!("\n## `{class}`\n\n{}", paragraph(meaning));
        if class == FailureClass::None {
            continue;
        }
        page += "\n";
        page += &list_item(&format!("**Restarted:** {}", restart_rule(&class)));
        let remedy = class.finding().remedy;
        if !remedy.is_empty() {
            page += &list_item(&format!("**Remedy:** {remedy}"));
        }
    }
    generated_page::check_or_update("docs/reference/failure-classes.md", &page);
}

/// Says in words whether and when a run is restarted after this class of failure.
fn restart_rule(class: &FailureClass) -> String {
    if let Some(rule) = special_rule(class) {
        return rule.to_owned();
    }
    let finding = class.finding();
    let mut rule = match finding.retry_condition {
        Some(RetryCondition::RanLong) => {
            "Yes, if the attempt had trained and had run for an hour. Otherwise, once at most."
        }
        Some(RetryCondition::WorkedBefore) => "Only if the run has trained with this command line before.",
        Some(RetryCondition::EarlierCheckpoint) => {
            "Yes. If the checkpoint fails to load twice, it is set aside, and the one before it is tried."
        }
        None if finding.retry => "Yes.",
        None if class.is_a_hardware_fault() => "Only if a spare host can take over.",
        None => "Once at most.",
    }
    .to_owned();
    if !finding.pause.is_zero() {
        rule += &format!(" The restart waits at least {} seconds.", finding.pause.as_secs());
    }
    rule
}

/// The rules that `domain::run` or the signatures add to a class's own policy.
fn special_rule(class: &FailureClass) -> Option<&'static str> {
    let rule = match class {
        FailureClass::GpuEcc => {
            "Yes, if a spare host can take over, or if the kernel reports that the error was contained (Xid 94). If \
             only the job reports the error, the GPU check before the next launch decides. Slurm and Ray have no such \
             check, so there the run fails."
        }
        FailureClass::GpuLost => {
            "Only if a spare host can take over. A problem with the driver, such as a version mismatch, is otherwise \
             restarted once at most."
        }
        FailureClass::Nan => "Yes. The run fails if the NaN comes back at the same step and no checkpoint is to blame.",
        FailureClass::DiskFull => "Once at most, and never after the supervisor has stopped the run.",
        FailureClass::Outage => "Yes, as soon as the mount is back. This does not use up a restart.",
        FailureClass::BadSave => "No.",
        FailureClass::LossSpike => "No, the job keeps running, unless you set `watchdog.on_spike = \"rollback\"`.",
        _ => return None,
    };
    Some(rule)
}
