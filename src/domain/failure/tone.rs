//! What kind of thing a line says, whatever it is about: a warning, an exception, or a step.

use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

pub type Pattern = LazyLock<Regex>;

static LEVEL: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r"(^|[^=\w])(WARN(ING)?|INFO|DEBUG)\b|Warning:|\b(warning|[Ww]arn)[:\]]|\[NeMo [WI] ",
        r"|\[[WI](\d{3}| \w+\.cpp)|(^|[ :\]])[WI]\d{4} \d\d:|\d: [WI] \w+/",
    ))
});
static DOES_WITHOUT: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r"(?i)(failed to|unable to|could ?n[o']t|cannot|can't|error( while)?) (import|load)|import of .* failed",
        r"|not (available|installed)|unavailable|error caught was|skipping|\boptional\b",
    ))
});
static GOES_ON: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r"(?i)\b(retrying|will retry|falling back|will fall ?back|continuing|ignoring (the |this )?(error|exception)",
        r"|skipping (this |the )?(batch|sample|step)|(safely|can be) ignored?)\b",
    ))
});
static EXCEPTION: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r"(^|[^\w.(])(\w+\.)*([A-Z]\w*Error|([A-Z]\w*)?Exception|KeyboardInterrupt|StopIteration|SystemExit)",
        r"(:|\s*$)",
    ))
});
static STEP: Pattern = LazyLock::new(|| {
    pattern(concat!(
        r#"(?i)\b(global_)?(step|iter|iteration|epoch)\b[ :=\[]*\d+.*loss['"]?[ :=]+-?\d"#,
        r#"|\{['"]loss['"]: '?-?\d"#,
    ))
});

pub fn pattern(text: &str) -> Regex {
    RegexBuilder::new(text).unicode(false).build().expect("the pattern is valid")
}

/// Whether its writer took it for less than an error. What an exception's own message says of that does not count.
pub fn is_a_warning(line: &str) -> bool {
    let line = line.as_bytes();
    match EXCEPTION.find(line).map(|exception| &line[..exception.start()]) {
        Some(before) => LEVEL.is_match(before) || DOES_WITHOUT.is_match(before) || GOES_ON.is_match(before),
        None => LEVEL.is_match(line) || GOES_ON.is_match(line),
    }
}

/// Whether it says that something which the job can do without is missing.
pub fn does_without(line: &str) -> bool {
    let line = line.as_bytes();
    let before = EXCEPTION.find(line).map_or(line, |exception| &line[..exception.start()]);
    DOES_WITHOUT.is_match(before) || GOES_ON.is_match(before)
}

/// Whether it is the line that ends a Python traceback.
pub fn is_an_exception(line: &str) -> bool {
    EXCEPTION.is_match(line.as_bytes()) && !is_source_code(line)
}

/// Whether it is a statement that a traceback quotes. Its message has not been filled in yet.
pub fn is_source_code(line: &str) -> bool {
    line.contains("  raise ") || line.contains("  assert ")
}

/// Whether it looks like any trainer's step. A progress bar does not, since it is drawn once more after an error.
pub fn is_a_step(line: &str) -> bool {
    STEP.is_match(line.as_bytes()) && !line.contains("%|")
}
