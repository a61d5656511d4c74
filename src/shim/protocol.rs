//! What the shim, the probe and the supervisor tell each other: a few files in one folder per node and attempt.
//!
//! A live shim outlasts upgrades of trainctl, so this only ever grows, and readers skip lines that they do not know.
//! The shim compiles this file too, so it uses the standard library alone.

use std::collections::HashMap;
use std::fmt;

use crate::sys::procfs::ProcessId;

pub const FORMAT: u32 = 1;

pub const PROGRAM: &str = "trainctl-shim";
pub const SPEC: &str = "spec";
pub const LOG: &str = "job.log";
/// Locked for as long as the shim lives, where the file system has locks.
pub const LOCK: &str = "shim.lock";
/// Created exclusively: as a file by the one shim that may start the job, or as a folder to forbid that for good.
pub const CLAIM: &str = "claim";
pub const CLAIMED_BEFORE: &str = "this attempt was started before, or called off; use `trainctl start`";
pub const CHECK_THE_PROGRAM: &str = "check job.command or job.python";
pub const SHIM_EVENTS: &str = "shim.events";
/// Ends a line of [`SHIM_EVENTS`] whose write may have been cut short.
pub const TORN: &str = "\x18\n";
pub const PROBE_EVENTS: &str = "probe.events";
pub const PROBE_DIR: &str = "probe";
/// Rewritten in place by a node's first rank: a count that grows with each step, and `eval` or `step`.
pub const STEP_COUNTER: &str = "pulse";
/// A count that the shim raises each second, for a supervisor on another host, where its lock may not show.
pub const BEAT: &str = "beat";
/// The name of the machine, where that is not settled before the launch.
pub const HOST: &str = "host";
/// One file per rank, named by its pid.
pub const STACKS_DIR: &str = "stacks";
/// Followed by a rank: that rank's dump of PyTorch's flight recorder.
pub const FLIGHT_RECORD: &str = "flight-recorder.";
/// Created exclusively before the stop signal is sent, so that it is sent once whoever asks.
pub const SIGNALLED: &str = "signalled";

pub const REQUESTS_DIR: &str = "requests";
/// A symbolic link whose target is a [`SignalRequest`], or a file that holds one where there are no links.
pub const REQUEST_SIGNAL: &str = "requests/signal";
pub const REQUEST_KILL: &str = "requests/kill";
pub const REQUEST_STACKS: &str = "requests/stacks";
pub const REQUEST_FLIGHT_RECORDS: &str = "requests/flight-records";
/// The supervisor's word that the handler is armed, for a shim that gets SIGTERM and has no probe to ask.
pub const ARMED: &str = "requests/armed";

/// Marks every process of an attempt, so that they can be found if the shim is killed.
pub const ATTEMPT_VARIABLE: &str = "TRAINCTL_ATTEMPT_ID";
/// The real-time signal on which the probe dumps stacks.
pub const STACKS_SIGNAL: i32 = 45;

/// What the shim runs. Stored as NUL-separated `key=value` fields.
#[derive(Debug, Default, PartialEq)]
pub struct Spec {
    pub argv: Vec<String>,
    pub workdir: String,
    /// A file without which the job cannot start. Only the shim sees the image's files.
    pub script: Option<String>,
    pub signal: i32,
    pub signal_all_ranks: bool,
    pub probe: bool,
    /// The supervisor is on another host.
    pub is_remote: bool,
}

pub fn node_folder_name(node: impl fmt::Display) -> String {
    format!("node{node}")
}

/// One of a node's variables, by the name that launch scripts use and by torchrun's.
pub fn rendezvous(name: &str, value: String) -> [(String, String); 2] {
    [(name.to_owned(), value.clone()), (format!("PET_{name}"), value)]
}

impl Spec {
    pub fn encode(&self) -> String {
        let mut fields = vec![
            format!("workdir={}", self.workdir),
            format!("signal={}", self.signal),
            format!("all-ranks={}", self.signal_all_ranks),
            format!("probe={}", self.probe),
            format!("remote={}", self.is_remote),
        ];
        fields.extend(self.script.iter().map(|script| format!("script={script}")));
        fields.extend(self.argv.iter().map(|argument| format!("arg={argument}")));
        fields.join("\0")
    }

    pub fn decode(text: &str) -> Self {
        let mut spec = Self::default();
        for (key, value) in text.split('\0').filter_map(|field| field.split_once('=')) {
            match key {
                "arg" => spec.argv.push(value.to_owned()),
                "workdir" => value.clone_into(&mut spec.workdir),
                "script" => spec.script = Some(value.to_owned()),
                "signal" => spec.signal = value.parse().unwrap_or(0),
                "all-ranks" => spec.signal_all_ranks = value == "true",
                "probe" => spec.probe = value == "true",
                "remote" => spec.is_remote = value == "true",
                _ => {}
            }
        }
        spec
    }
}

#[derive(Debug, PartialEq)]
pub struct SignalRequest {
    pub signal: i32,
    pub targets: Vec<ProcessId>,
}

impl SignalRequest {
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_ascii_whitespace();
        Some(Self { signal: words.next()?.parse().ok()?, targets: words.map(ProcessId::parse).collect::<Option<_>>()? })
    }
}

impl fmt::Display for SignalRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.signal)?;
        self.targets.iter().try_for_each(|target| write!(f, " {target}"))
    }
}

/// The job's processes that matter, with pids as the job sees them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Survey {
    pub launcher: Option<ProcessId>,
    /// With no launcher and no rank: a program such as `docker`, through which the job runs out of sight.
    pub client: Option<String>,
    /// Global rank and process, lowest rank first.
    pub ranks: Vec<(u32, ProcessId)>,
}

/// One line of [`SHIM_EVENTS`].
#[derive(Clone, Debug, PartialEq)]
pub enum ShimEvent {
    Format(u32),
    Started(ProcessId),
    NotStarted(String),
    Surveyed(Survey),
    /// The shim itself was told to stop, by `docker stop` for instance.
    Terminated,
    /// What a scheduler knows as the job was killed, so the shim kills the rest.
    CutOff,
    Signalled,
    NotSignalled(String),
    /// It ended the job after [`ShimEvent::Terminated`], because the training loop had not begun.
    EndedInSetup,
    /// The names of processes that outlived the job's command.
    KilledLeftovers(String),
    /// How many ranks it asked to dump their flight recorders.
    AskedForDumps(usize),
    /// How many segments of shared memory the job had left, and the path of the first.
    RemovedSegments(usize, String),
    /// The exit record: written once no process of the job is left.
    ExitCode(i32),
    ExitSignal(i32),
}

impl fmt::Display for ShimEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Format(format) => write!(f, "format {format}"),
            Self::Started(process) => write!(f, "started {process}"),
            Self::NotStarted(why) => write!(f, "not-started {}", why.replace('\n', " ")),
            Self::Surveyed(survey) => {
                write!(f, "survey")?;
                survey.launcher.iter().try_for_each(|launcher| write!(f, " launcher={launcher}"))?;
                survey.client.iter().try_for_each(|client| write!(f, " client={client}"))?;
                survey.ranks.iter().try_for_each(|(rank, process)| write!(f, " {rank}={process}"))
            }
            Self::Terminated => write!(f, "terminated"),
            Self::CutOff => write!(f, "cut-off"),
            Self::Signalled => write!(f, "signalled"),
            Self::NotSignalled(why) => write!(f, "not-signalled {}", why.replace('\n', " ")),
            Self::EndedInSetup => write!(f, "ended-in-setup"),
            Self::KilledLeftovers(names) => write!(f, "killed-leftovers {}", names.replace('\n', " ")),
            Self::AskedForDumps(count) => write!(f, "asked-for-dumps {count}"),
            Self::RemovedSegments(count, first) => write!(f, "removed-segments {count} {}", first.replace('\n', " ")),
            Self::ExitCode(code) => write!(f, "exit-code {code}"),
            Self::ExitSignal(signal) => write!(f, "exit-signal {signal}"),
        }
    }
}

impl ShimEvent {
    pub fn parse_all(text: &str) -> impl Iterator<Item = Self> {
        whole_lines(text).filter(|line| !line.ends_with(TORN.trim_end())).filter_map(Self::parse)
    }

    fn parse(line: &str) -> Option<Self> {
        let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
        Some(match word {
            "format" => Self::Format(rest.parse().ok()?),
            "started" => Self::Started(ProcessId::parse(rest)?),
            "not-started" => Self::NotStarted(rest.to_owned()),
            "survey" => {
                let mut survey = Survey::default();
                for (role, process) in rest.split(' ').filter_map(|entry| entry.split_once('=')) {
                    match role.parse() {
                        Ok(rank) => survey.ranks.push((rank, ProcessId::parse(process)?)),
                        Err(_) if role == "launcher" => survey.launcher = ProcessId::parse(process),
                        Err(_) if role == "client" => survey.client = Some(process.to_owned()),
                        Err(_) => {}
                    }
                }
                Self::Surveyed(survey)
            }
            "terminated" => Self::Terminated,
            "cut-off" => Self::CutOff,
            "signalled" => Self::Signalled,
            "not-signalled" => Self::NotSignalled(rest.to_owned()),
            "ended-in-setup" => Self::EndedInSetup,
            "killed-leftovers" => Self::KilledLeftovers(rest.to_owned()),
            "asked-for-dumps" => Self::AskedForDumps(rest.parse().ok()?),
            "removed-segments" => {
                let (count, first) = rest.split_once(' ')?;
                Self::RemovedSegments(count.parse().ok()?, first.to_owned())
            }
            "exit-code" => Self::ExitCode(rest.parse().ok()?),
            "exit-signal" => Self::ExitSignal(rest.parse().ok()?),
            _ => return None,
        })
    }
}

/// Where the probe saw a process be, inside a framework that it knows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    #[default]
    Unknown,
    /// Inside `pretrain()`, before the training loop.
    Setup,
    /// In set-up, writing an index cache that later launches would trust even if it were cut short.
    Caching,
    Loop,
}

/// What the probe has said about one process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Probed {
    pub rank: Option<u32>,
    pub dumps_stacks: bool,
    /// Signals that now have a handler which leads to a save.
    pub armed: Vec<i32>,
    /// Signals whose handler does something else, and its name.
    pub other_handlers: Vec<(i32, String)>,
    /// A handler was armed and has been taken away, as at the end of training.
    pub released: bool,
    pub phase: Phase,
    pub saves_nothing: bool,
}

/// All of [`PROBE_EVENTS`], whose lines are `PID WORD ARGUMENTS`.
#[derive(Debug, Default)]
pub struct ProbeReport(HashMap<u32, Probed>);

impl ProbeReport {
    pub fn parse(text: &str) -> Self {
        let mut report = Self::default();
        for line in whole_lines(text) {
            let mut words = line.splitn(4, ' ');
            let (Some(Ok(pid)), Some(word)) = (words.next().map(str::parse), words.next()) else { continue };
            let number = words.next().and_then(|number| number.parse::<i32>().ok());
            let probed = report.0.entry(pid).or_default();
            match (word, number) {
                // A new interpreter under this pid: nothing said before holds.
                ("loaded", rank) => {
                    *probed = Probed { rank: rank.and_then(|n| n.try_into().ok()), ..Probed::default() }
                }
                ("dumps-stacks", _) => probed.dumps_stacks = true,
                ("armed" | "other-handler" | "no-handler", Some(signal)) => {
                    probed.released |= word == "no-handler" && probed.armed.contains(&signal);
                    probed.armed.retain(|armed| *armed != signal);
                    probed.other_handlers.retain(|(other, _)| *other != signal);
                    match word {
                        "armed" => probed.armed.push(signal),
                        "other-handler" => probed.other_handlers.push((signal, words.collect())),
                        _ => {}
                    }
                }
                ("setup", _) => probed.phase = Phase::Setup,
                ("caching", _) => probed.phase = Phase::Caching,
                ("loop", _) => probed.phase = Phase::Loop,
                ("saves-nothing", _) => probed.saves_nothing = true,
                _ => {}
            }
        }
        report
    }

    pub fn of(&self, pid: u32) -> Option<&Probed> {
        self.0.get(&pid)
    }

    pub fn saw_a_rank(&self) -> bool {
        self.0.values().any(|probed| probed.rank.is_some())
    }

    /// The furthest that any process of the attempt has come.
    pub fn phase(&self) -> Phase {
        let reached = |phase: &Phase| self.0.values().any(|probed| probed.phase == *phase);
        [Phase::Loop, Phase::Caching, Phase::Setup].into_iter().find(reached).unwrap_or_default()
    }
}

/// A last line without its newline is still being written.
fn whole_lines(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_keeps_awkward_arguments() {
        let argv = ["a=b c", "", "line\nbreak", "训练"].map(String::from).to_vec();
        let spec = Spec { argv, workdir: "/a=b".into(), signal: 2, probe: true, ..Spec::default() };
        assert_eq!(Spec::decode(&spec.encode()), spec);
    }

    #[test]
    fn format_1_events_are_read_and_a_torn_exit_record_is_not() {
        let text = "format 1\nfrom-the-future x\nsurvey launcher=7:10 0=8:11 1=9:12\nexit-code 13";
        let id = |pid, start| ProcessId { pid, start };
        let survey = Survey { launcher: Some(id(7, 10)), client: None, ranks: vec![(0, id(8, 11)), (1, id(9, 12))] };
        let events: Vec<_> = ShimEvent::parse_all(text).collect();
        assert_eq!(events, [ShimEvent::Format(1), ShimEvent::Surveyed(survey)]);
        assert_eq!(events[1].to_string(), "survey launcher=7:10 0=8:11 1=9:12");
    }

    #[test]
    fn the_last_word_on_a_handler_counts() {
        let report = ProbeReport::parse("5 loaded 0\n5 armed 2\n5 other-handler 2 lib.on int\n6 armed 2\n6 loaded 1\n");
        assert_eq!(report.of(5).unwrap().other_handlers, [(2, "lib.on int".to_owned())]);
        assert!(report.of(5).unwrap().armed.is_empty());
        assert!(report.of(6).unwrap().armed.is_empty(), "an exec drops the handler");
    }

    #[test]
    fn ranks_that_start_over_do_not_undo_the_loop() {
        assert_eq!(ProbeReport::parse("5 setup\n5 loop\n9 setup\n").phase(), Phase::Loop);
        assert_eq!(ProbeReport::parse("5 caching\n6 setup\n").phase(), Phase::Caching);
    }
}
