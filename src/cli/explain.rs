//! `trainctl explain`

use std::fmt;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::output::Format;
use super::project::{self, Project, Selection};
use crate::config::Config;
use crate::control::View;
use crate::domain::failure::{Classifier, FailureClass, Finding};
use crate::domain::framework;
use crate::domain::run::{Failure, Phase, Run};
use crate::error::Refusal;
use crate::shim::{flight_records, log};

#[derive(clap::Args)]
pub struct Args {
    /// Any job's log, or the kernel's; `-` for standard input [default: the run's latest failure]
    log: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Explanation {
    class: FailureClass,
    retry: bool,
    evidence: Vec<String>,
    remedy: String,
    attempt: Option<u32>,
    /// How that attempt ended.
    message: Option<String>,
    /// Why the run is not restarted, whatever `retry` says of the class.
    halted: Option<String>,
    /// A bad loss or a bad save, which the job has lived through.
    warnings: Vec<String>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let view = args.log.is_none().then(|| Project::find(selection)?.current()).transpose()?.map(|(_, view)| view);
    let (attempt, Failure { class, retry, evidence, remedy, message, .. }) = match &args.log {
        Some(log) => {
            let mut failure = of_a_log(selection, log)?;
            failure.evidence.extend(flight_records::findings_beside(log));
            (None, failure)
        }
        None => of_the_run(view.as_ref())?,
    };
    let mut warnings = view.as_ref().map(|view| warnings_of(&view.run)).unwrap_or_default();
    warnings.retain(|warning| *warning != message);
    let halted =
        view.filter(|view| view.phase() == Phase::Failed).and_then(|view| view.run.attempt?.result()?.halted.clone());
    let message = Some(message).filter(|message| !message.is_empty());
    args.format.print(&Explanation { class, retry, evidence, remedy, attempt, message, halted, warnings })
}

fn warnings_of(run: &Run) -> Vec<String> {
    let earlier = run.restart_state.bad_loss.as_ref().map(|text| format!("earlier, {text}"));
    run.bad_loss().or(earlier).into_iter().chain(run.restart_state.bad_save.as_ref().map(ToString::to_string)).collect()
}

/// What is wrong with a run that has not failed.
fn trouble_of(run: &Run) -> Option<Failure> {
    let Some((fault, message)) = run.attempt.as_ref()?.bad_loss.zip(run.bad_loss()) else {
        return Some(Failure::new(
            FailureClass::BadSave.finding(),
            run.restart_state.bad_save.as_ref()?.to_string(),
            None,
        ));
    };
    let finding = match fault.jumped_at() {
        None => FailureClass::Nan.finding(),
        Some(since) => Finding {
            class: FailureClass::LossSpike,
            remedy: format!(
                "Look at the data and the settings from step {since} on. The last checkpoint from before it is kept; \
                 to go back, stop the run and use `trainctl rollback`."
            ),
            ..Finding::default()
        },
    };
    Some(Failure::new(finding, message, None))
}

fn of_the_run(view: Option<&View>) -> Result<(Option<u32>, Failure)> {
    let Some((view, attempt)) = view.and_then(|view| Some(view).zip(view.run.attempt.as_ref())) else {
        bail!(Refusal::WrongState("the run has never been launched; `trainctl explain FILE` reads any log".to_owned()));
    };
    let without_evidence = |class: FailureClass, message| Failure::new(class.finding(), message, None);
    Ok(match (attempt.stalled.clone().filter(|_| attempt.is_live()), view.run.restart_state.failure.clone()) {
        (Some(why), _) => (
            Some(attempt.number),
            Failure { evidence: attempt.stall_evidence.clone(), ..without_evidence(FailureClass::Hang, why) },
        ),
        (None, Some((number, failure))) => (Some(number), failure),
        (None, None) => match trouble_of(&view.run) {
            Some(trouble) => (Some(attempt.number), trouble),
            None => (None, without_evidence(FailureClass::None, String::new())),
        },
    })
}

fn of_a_log(selection: &Selection, path: &Path) -> Result<Failure> {
    let project = Project::find_if_any(selection)?.filter(|project| project.config_path.exists());
    let config = project.map(|project| project::load(&project.config_path, &selection.overrides));
    let config = config.transpose().context("the config's signatures cannot be read")?.unwrap_or_else(Config::default);
    let framework = framework::of(&config.job)?;
    let mut classifier = Classifier::new(&*framework, &config.signature)?;
    let unreadable = || format!("cannot read {}; name a log file", path.display());
    let spooled = (!path.is_file()).then(|| spool(path)).transpose().with_context(unreadable)?;
    let file = spooled.as_ref().map_or(path, |spooled| spooled.path());
    let mut start = [0; 2];
    if std::fs::File::open(file).and_then(|mut file| file.read_exact(&mut start)).is_ok() && NOT_PLAIN.contains(&start)
    {
        bail!(
            "{} is compressed or UTF-16; pipe it through zcat, zstdcat or iconv into `trainctl explain -`",
            path.display()
        );
    }
    log::read_lines(file, 0, true, |line| classifier.read_line(line)).with_context(unreadable)?;
    Ok(Failure::new(classifier.conclude(false), String::new(), None))
}

const NOT_PLAIN: [[u8; 2]; 4] = [[0x1f, 0x8b], [0x28, 0xb5], [0xff, 0xfe], [0xfe, 0xff]];

fn spool(pipe: &Path) -> io::Result<tempfile::NamedTempFile> {
    let mut source: Box<dyn Read> =
        if pipe == Path::new("-") { Box::new(io::stdin()) } else { Box::new(std::fs::File::open(pipe)?) };
    let mut copy = tempfile::NamedTempFile::new()?;
    io::copy(&mut source, &mut copy)?;
    Ok(copy)
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let evidence: String = self.evidence.iter().map(|line| format!("\n  evidence  {line}")).collect();
        let warnings: String = self.warnings.iter().map(|warning| format!("\n  warning   {warning}")).collect();
        if self.class == FailureClass::None {
            return write!(f, "none: nothing fatal is there{evidence}{warnings}");
        }
        write!(f, "{}", self.class)?;
        if let Some((attempt, message)) = self.attempt.zip(self.message.as_ref()) {
            write!(f, ", in attempt {attempt}: {message}")?;
        }
        f.write_str(&evidence)?;
        write!(f, "\n  retry     {}\n  remedy    {}", if self.retry { "yes" } else { "no" }, self.remedy)?;
        f.write_str(&warnings)?;
        self.halted.iter().try_for_each(|why| write!(f, "\n  halted    {why}; `trainctl start` launches it again"))
    }
}
