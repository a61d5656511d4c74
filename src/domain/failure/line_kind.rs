//! Recognises the kind of a log line, whatever its subject: a warning, an exception, source code or a training step.

use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

/// A regular expression that is compiled on first use.
pub type Pattern = LazyLock<Regex>;

/// The levels below "error", as Python, NeMo, glog and c10 print them.
static LOW_LOG_LEVEL: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r"(^|[^=\w])(WARN(ING)?|INFO|DEBUG)\b|Warning:|\b(warning|[Ww]arn)[:\]]|\[NeMo [WI] ",
        r"|\[[WI](\d{3}| \w+\.cpp)|(^|[ :\]])[WI]\d{4} \d\d:|\d: [WI] \w+/",
    ))
});
/// Wording for a feature that is missing, and that the job can presumably do without.
static MISSING_OPTIONAL: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r"(?i)(failed to|unable to|could ?n[o']t|cannot|can't|error( while)?) (import|load)|import of .* failed",
        r"|not (available|installed)|unavailable|error caught was|skipping|\boptional\b",
    ))
});
/// Wording which says that the job carries on after an error.
static CONTINUES: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r"(?i)\b(retrying|will retry|falling back|will fall ?back|continuing|ignoring (the |this )?(error|exception)",
        r"|skipping (this |the )?(batch|sample|step)|(safely|can be) ignored?)\b",
    ))
});
/// The name of a Python exception's type, as in `ValueError: ...`.
static EXCEPTION: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r"(^|[^\w.(])(\w+\.)*([A-Z]\w*Error|([A-Z]\w*)?Exception|KeyboardInterrupt|StopIteration|SystemExit)",
        r"(:|\s*$)",
    ))
});
/// A step number followed by a loss, or the dictionary that Hugging Face's `Trainer` logs.
static STEP: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r#"(?i)\b(global_)?(step|iter|iteration|epoch)\b[ :=\[]*\d+.*loss['"]?[ :=]+-?\d"#,
        r#"|\{['"]loss['"]: '?-?\d"#,
    ))
});

/// Compiles a built-in pattern in ASCII mode, in which word boundaries are fast.
pub fn pattern(text: &str) -> Regex {
    RegexBuilder::new(text).unicode(false).build().expect("the pattern is valid")
}

/// Whether the program that wrote the line treated it as less than an error. If the line has an exception, only the
/// text before it counts, since an exception's own message may contain any of these words.
pub fn is_a_warning(line: &str) -> bool {
    let line = line.as_bytes();
    match EXCEPTION.find(line).map(|exception| &line[..exception.start()]) {
        Some(before) => {
            LOW_LOG_LEVEL.is_match(before) || MISSING_OPTIONAL.is_match(before) || CONTINUES.is_match(before)
        }
        None => LOW_LOG_LEVEL.is_match(line) || CONTINUES.is_match(line),
    }
}

/// Whether the line says that something optional is missing, or that the job carries on regardless.
pub fn is_tolerated(line: &str) -> bool {
    let line = line.as_bytes();
    let before = EXCEPTION.find(line).map_or(line, |exception| &line[..exception.start()]);
    MISSING_OPTIONAL.is_match(before) || CONTINUES.is_match(before)
}

/// Whether this is the line that ends a Python traceback.
pub fn is_an_exception(line: &str) -> bool {
    EXCEPTION.is_match(line.as_bytes()) && !is_source_code(line)
}

/// Whether the line is a statement that a traceback quotes. It may contain the text of an error that never happened.
pub fn is_source_code(line: &str) -> bool {
    line.contains("  raise ") || line.contains("  assert ")
}

/// Whether the line looks like a logged step of any trainer. A progress bar does not count, since it is drawn once more
/// after an error.
pub fn is_a_step(line: &str) -> bool {
    STEP.is_match(line.as_bytes()) && !line.contains("%|")
}
