//! Follows each rank's Python tracebacks: where an exception was raised, and whether something caught it.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::tone::{self, Pattern, pattern};

/// More ranks than this in the middle of a traceback are not told apart.
const MOST_WRITERS: usize = 4096;

/// The prefixes of PyTorch and torchrun, `srun --label`, pdsh, Ray and mpirun.
static WRITER: Pattern = LazyLock::new(|| {
    pattern(r"\[(rank|default)\d+\]:|^ *\d+: |^[a-z][\w.-]*\d: | pid=\d+(, ip=[\d.]+)?\)|^\[\d+,\d+\]<")
});
static PART: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r#"Traceback \(most recent|File "[^"]*", line \d|(During handling of t|T)he above exception"#,
        r"|Exception ignored|--- Logging error ---|Error in atexit|in DataLoader worker process",
    ))
});
/// Python prints a traceback from the frame that caught it. The job goes on after any of these has.
static CATCHER: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r", in (__del__|_run_finalizers|_exitfunc|_feed|_serve|emit|safe_import\w*|_?(is|has)_\w*(available|installed))\s*$",
        r"|resource_tracker\.py",
    ))
});
/// Where a process begins, so that nothing is left to catch an exception.
static ENTRY: Pattern = LazyLock::new(|| pattern(r"runpy|, in (<module>|main|_bootstrap)\s*$"));
static PLACES: LazyLock<[(Place, regex::bytes::Regex); 5]> = LazyLock::new(|| {
    [
        (Place::Settings, r", in (__post_init__|validate\w*|finalize)\s*$|[Tt]okenizer"),
        (
            Place::Data,
            r"/datasets?/|datasets?\.py|data_samplers|_utils/fetch\.py|/pyarrow/|/energon/|DataLoader worker",
        ),
        (Place::Rendezvous, r"distributed/(elastic/)?rendezvous|, in _store_based_barrier"),
        (Place::Saving, r"state_dict_saver|filesystem_async|, in _?(async_)?save\w*\s*$"),
        (Place::Loading, r"state_dict_loader|serialization\.py.*load|, in (\w*load\w*checkpoint\w*|read_metadata)\s*$"),
    ]
    .map(|(place, frames)| (place, pattern(frames)))
});
/// PyTorch puts this before each line of a traceback only when the exception ends the rank.
static UNCAUGHT: Pattern = LazyLock::new(|| pattern(r"\[rank\d+\]: "));

/// The part of a trainer that a traceback's innermost known frame is in.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Settings,
    Rendezvous,
    Data,
    Saving,
    Loading,
}

/// What is known of the traceback that a line belongs to.
#[derive(Clone, Copy, Default)]
pub struct Context {
    pub place: Option<Place>,
    pub is_caught: bool,
    pub ends_the_rank: bool,
}

#[derive(Default)]
struct Traceback {
    context: Context,
    stage: Stage,
    /// Its heading said that it changes nothing.
    is_ignored: bool,
    /// The line before it said that the job does without something. That may be by chance, which its first frame shows.
    follows_an_excuse: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    /// The next traceback belongs to this one.
    Announced,
    Begun,
    InFrames,
    /// In frames that had no heading.
    Loose,
    #[default]
    Ended,
}

#[derive(Default)]
pub struct Tracebacks {
    by_writer: HashMap<Vec<u8>, Traceback>,
    last_line: String,
}

impl Tracebacks {
    /// `matters`: some signature matches the line. Most lines need no look.
    pub fn read_line(&mut self, line: &str, matters: bool) -> Context {
        let is_a_part = PART.is_match(line.as_bytes());
        let matters = matters || !self.by_writer.is_empty() && line.contains("SystemExit");
        let context = if is_a_part || matters { self.follow(line, is_a_part) } else { Context::default() };
        if !line.trim().is_empty() {
            line.clone_into(&mut self.last_line);
        }
        context
    }

    /// Whether the log stops inside a traceback that nothing caught, or its exception has a name of no known form.
    pub fn is_one_cut_short(&self) -> bool {
        self.by_writer.values().any(|it| matches!(it.stage, Stage::Begun | Stage::InFrames) && !it.context.is_caught)
    }

    fn follow(&mut self, line: &str, is_a_part: bool) -> Context {
        let is_told_apart = self.by_writer.len() < MOST_WRITERS;
        let writer = WRITER.find(line.as_bytes()).filter(|_| is_told_apart).map_or(&[][..], |found| found.as_bytes());
        let traceback = self.by_writer.entry(writer.to_vec()).or_default();
        if is_a_part {
            traceback.take_part(line, &self.last_line);
        }
        let mut context = if traceback.stage == Stage::Ended { Context::default() } else { traceback.context };
        if !is_a_part && tone::is_an_exception(line) {
            traceback.stage = Stage::Ended;
            context.ends_the_rank = UNCAUGHT.is_match(line.as_bytes()) && !traceback.is_ignored;
            context.is_caught &= !context.ends_the_rank;
        }
        context
    }
}

impl Traceback {
    fn take_part(&mut self, line: &str, last_line: &str) {
        let place = PLACES.iter().find(|(_, frames)| frames.is_match(line.as_bytes())).map(|(place, _)| *place);
        if line.contains("Traceback (most recent") {
            if self.stage != Stage::Announced {
                let follows_an_excuse = tone::does_without(last_line) && !UNCAUGHT.is_match(line.as_bytes());
                let is_ignored = tone::does_without(line);
                let context = Context { is_caught: is_ignored, ..Context::default() };
                *self = Self { context, stage: Stage::Begun, is_ignored, follows_an_excuse };
            }
            self.stage = Stage::Begun;
        } else if line.contains("File \"") {
            if self.stage == Stage::Ended {
                // Frames with no heading are an excerpt's, or a dump of a live stack.
                *self = Self { stage: Stage::Loose, ..Self::default() };
                self.context.is_caught = CATCHER.is_match(line.as_bytes());
            } else if self.stage == Stage::Begun {
                let is_excused = self.follows_an_excuse && !ENTRY.is_match(line.as_bytes());
                self.context.is_caught |= is_excused || CATCHER.is_match(line.as_bytes());
                self.stage = Stage::InFrames;
            }
            self.context.place = place.or(self.context.place);
        } else if line.contains("he above exception") {
            // A chain is caught as a whole. But an earlier link always begins at a frame that caught it.
            let context = Context { is_caught: self.is_ignored, ..Context::default() };
            (self.stage, self.context) = (Stage::Announced, context);
        } else {
            let is_ignored = !line.contains("in DataLoader worker process");
            let context = Context { place, is_caught: is_ignored, ends_the_rank: false };
            *self = Self { context, stage: Stage::Announced, is_ignored, follows_an_excuse: false };
        }
    }
}
