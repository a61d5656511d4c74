//! Follows the Python tracebacks in a log, to learn where each exception was raised and whether it was caught.
//!
//! The lines of different ranks are interleaved, so there is one traceback for each line prefix, such as `[rank3]:`.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::line_kind::{self, Pattern, pattern};

/// Beyond this many prefixes, all lines are treated as coming from one rank, which bounds the memory used.
const MAX_PREFIXES: usize = 4096;

/// What PyTorch, torchrun, `srun --label`, pdsh, Ray and mpirun put before each line of a rank.
static RANK_PREFIX: Pattern = LazyLock::new(|| {
    pattern(r"\[(rank|default)\d+\]:|^ *\d+: |^[a-z][\w.-]*\d: | pid=\d+(, ip=[\d.]+)?\)|^\[\d+,\d+\]<")
});
/// A traceback's heading, one of its frames, or a line that announces a traceback.
static TRACEBACK_LINE: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r#"Traceback \(most recent|File "[^"]*", line \d|(During handling of t|T)he above exception"#,
        r"|Exception ignored|--- Logging error ---|Error in atexit|in DataLoader worker process",
    ))
});
/// A traceback begins at the frame that caught its exception. If that frame is one of these, such as a finalizer or an
/// optional import, the job carries on.
static CATCHING_FRAME: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r", in (__del__|_run_finalizers|_exitfunc|_feed|_serve|emit|safe_import\w*|_?(is|has)_\w*(available|installed))\s*$",
        r"|resource_tracker\.py",
    ))
});
/// The outermost frame of a process. A traceback that begins here was caught by nothing.
static ENTRY_FRAME: Pattern = LazyLock::new(|| pattern(r"runpy|, in (<module>|main|_bootstrap)\s*$"));
/// The frames by which each part of a trainer is recognised. The first match counts.
static ORIGINS: LazyLock<[(Origin, regex::bytes::Regex); 5]> = LazyLock::new(|| {
    [
        (Origin::Settings, r", in (__post_init__|validate\w*|finalize)\s*$|[Tt]okenizer"),
        (
            Origin::Data,
            r"/datasets?/|datasets?\.py|data_samplers|_utils/fetch\.py|/pyarrow/|/energon/|DataLoader worker",
        ),
        (Origin::Rendezvous, r"distributed/(elastic/)?rendezvous|, in _store_based_barrier"),
        (Origin::Saving, r"state_dict_saver|filesystem_async|, in _?(async_)?save\w*\s*$"),
        (
            Origin::Loading,
            r"state_dict_loader|serialization\.py.*load|, in (\w*load\w*checkpoint\w*|read_metadata)\s*$",
        ),
    ]
    .map(|(place, frames)| (place, pattern(frames)))
});
/// PyTorch puts this prefix on a traceback only when the exception ends the rank.
static UNCAUGHT_PREFIX: Pattern = LazyLock::new(|| pattern(r"\[rank\d+\]: "));

/// The part of a trainer in which an exception was raised, judged by the innermost frame that is recognised.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Settings,
    Rendezvous,
    Data,
    Saving,
    Loading,
}

/// What is known about the traceback that a line belongs to. For a line outside any traceback, it is the default.
#[derive(Clone, Copy, Default)]
pub struct Context {
    pub origin: Option<Origin>,
    /// The job caught the exception and carried on.
    pub is_caught: bool,
    /// The line is an exception that PyTorch marked as ending its rank.
    pub ends_the_rank: bool,
}

/// The latest traceback of one rank.
#[derive(Default)]
struct Traceback {
    context: Context,
    stage: Stage,
    /// Its heading said that the exception is harmless, as in "Exception ignored in".
    is_ignored: bool,
    /// The line before its heading reported an error that the job tolerates. The traceback belongs to that error,
    /// unless its first frame shows that the two lines were neighbours by chance.
    follows_tolerated_error: bool,
}

/// How much of a traceback has been read.
#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    /// A line such as "During handling of the above exception" has said what the next traceback is about.
    Announced,
    /// The heading has been read, but no frame.
    AfterHeading,
    InFrames,
    /// The frames had no heading. They are from an excerpt of a log, or from a dump of a running process's stack.
    InFramesWithoutHeading,
    /// The exception's own line has been read, or no traceback has begun.
    #[default]
    Ended,
}

/// The tracebacks of all ranks.
#[derive(Default)]
pub struct Tracebacks {
    by_prefix: HashMap<Vec<u8>, Traceback>,
    /// The last line that was not blank.
    previous_line: String,
}

impl Tracebacks {
    /// Reads the next line of the log, and returns its context.
    ///
    /// For speed, a line is skipped unless it is part of a traceback, matches a signature or reports a `SystemExit`.
    pub fn read_line(&mut self, line: &str, matches_a_signature: bool) -> Context {
        let is_traceback_line = TRACEBACK_LINE.is_match(line.as_bytes());
        let context = if is_traceback_line || matches_a_signature || self.may_end_in_system_exit(line) {
            self.follow(line, is_traceback_line)
        } else {
            Context::default()
        };
        if !line.trim().is_empty() {
            line.clone_into(&mut self.previous_line);
        }
        context
    }

    /// Whether an uncaught traceback never reached its exception. Either the log was cut short, or the exception's name
    /// has an unusual form.
    pub fn any_is_unfinished(&self) -> bool {
        self.by_prefix.values().any(|traceback| {
            matches!(traceback.stage, Stage::AfterHeading | Stage::InFrames) && !traceback.context.is_caught
        })
    }

    fn may_end_in_system_exit(&self, line: &str) -> bool {
        !self.by_prefix.is_empty() && line.contains("SystemExit")
    }

    fn follow(&mut self, line: &str, is_traceback_line: bool) -> Context {
        let prefix = match RANK_PREFIX.find(line.as_bytes()) {
            Some(prefix) if self.by_prefix.len() < MAX_PREFIXES => prefix.as_bytes().to_vec(),
            _ => Vec::new(),
        };
        let traceback = self.by_prefix.entry(prefix).or_default();
        if is_traceback_line {
            traceback.read_line(line, &self.previous_line);
        }
        let mut context = if traceback.stage == Stage::Ended { Context::default() } else { traceback.context };
        if !is_traceback_line && line_kind::is_an_exception(line) {
            traceback.stage = Stage::Ended;
            context.ends_the_rank = UNCAUGHT_PREFIX.is_match(line.as_bytes()) && !traceback.is_ignored;
            if context.ends_the_rank {
                context.is_caught = false;
            }
        }
        context
    }
}

impl Traceback {
    /// `line` must match [`TRACEBACK_LINE`].
    fn read_line(&mut self, line: &str, previous_line: &str) {
        if line.contains("Traceback (most recent") {
            self.read_heading(line, previous_line);
        } else if line.contains("File \"") {
            self.read_frame(line);
        } else if line.contains("he above exception") {
            // A chain of exceptions is caught or not as a whole. Its earlier links always begin at a frame that caught
            // them, so what their frames suggested is forgotten.
            self.context = Context { is_caught: self.is_ignored, ..Context::default() };
            self.stage = Stage::Announced;
        } else {
            // The other announcements introduce exceptions that Python ignores, except for a data loader's.
            let is_ignored = !line.contains("in DataLoader worker process");
            let context = Context { origin: origin_of(line), is_caught: is_ignored, ends_the_rank: false };
            *self = Self { context, stage: Stage::Announced, is_ignored, follows_tolerated_error: false };
        }
    }

    fn read_heading(&mut self, line: &str, previous_line: &str) {
        if self.stage != Stage::Announced {
            self.follows_tolerated_error =
                line_kind::is_tolerated(previous_line) && !UNCAUGHT_PREFIX.is_match(line.as_bytes());
            self.is_ignored = line_kind::is_tolerated(line);
            self.context = Context { is_caught: self.is_ignored, ..Context::default() };
        }
        self.stage = Stage::AfterHeading;
    }

    /// The first frame shows whether the exception was caught. The last one that is recognised gives its origin.
    fn read_frame(&mut self, line: &str) {
        if self.stage == Stage::Ended {
            *self = Self { stage: Stage::InFramesWithoutHeading, ..Self::default() };
            self.context.is_caught = CATCHING_FRAME.is_match(line.as_bytes());
        } else if self.stage == Stage::AfterHeading {
            let is_tolerated = self.follows_tolerated_error && !ENTRY_FRAME.is_match(line.as_bytes());
            self.context.is_caught |= is_tolerated || CATCHING_FRAME.is_match(line.as_bytes());
            self.stage = Stage::InFrames;
        }
        if let Some(origin) = origin_of(line) {
            self.context.origin = Some(origin);
        }
    }
}

fn origin_of(line: &str) -> Option<Origin> {
    ORIGINS.iter().find(|(_, frames)| frames.is_match(line.as_bytes())).map(|(origin, _)| *origin)
}
