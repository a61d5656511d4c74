//! Keeps the generated part of a reference page up to date. Only tests use it.

use std::fs;
use std::path::Path;

/// Everything above this line is written by hand, and everything below it is generated.
const MARKER: &str =
    "<!-- The rest is generated from the source. To update it: UPDATE_DOCS=1 cargo test --lib docs -->\n";
const MAX_COLUMNS: usize = 120;

/// Fails unless `page` has `generated` below its marker. With `UPDATE_DOCS=1`, it rewrites the page instead.
pub fn check_or_update(page: &str, generated: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(page);
    let current = fs::read_to_string(&path).unwrap();
    let (introduction, _) = current.split_once(MARKER).unwrap_or_else(|| panic!("{page} lacks the line {MARKER}"));
    let expected = format!("{introduction}{MARKER}{generated}");
    if std::env::var("UPDATE_DOCS").is_ok_and(|value| value == "1") {
        fs::write(&path, expected).unwrap();
    } else {
        assert!(current == expected, "{page} is out of date; run `UPDATE_DOCS=1 cargo test --lib docs`");
    }
}

/// Wraps Markdown as a paragraph.
pub fn paragraph(text: &str) -> String {
    wrap(text, "")
}

/// Wraps Markdown as one item of a list.
pub fn list_item(text: &str) -> String {
    wrap(&format!("- {text}"), "  ")
}

/// Breaks `text` into lines, but never inside backticks. Each line after the first begins with `indent`.
fn wrap(text: &str, indent: &str) -> String {
    let mut in_code = false;
    let is_break = |character: char| {
        in_code ^= character == '`';
        character.is_whitespace() && !in_code
    };
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(is_break).filter(|word| !word.is_empty()) {
        match lines.last_mut() {
            None => lines.push(word.to_owned()),
            Some(line) if line.len() + 1 + word.len() <= MAX_COLUMNS => *line += &format!(" {word}"),
            Some(_) => lines.push(format!("{indent}{word}")),
        }
    }
    lines.join("\n") + "\n"
}
