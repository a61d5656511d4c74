//! Formats the table of prepared data that `prepare` and `start` print.

use super::output;
use crate::data::{Category, Manifest, Split};
use crate::text;

const HEADINGS: [&str; 6] = [">PREFIXES", ">DOCUMENTS", ">TOKENS", ">SHARE", ">EPOCHS", "CATEGORY"];

/// One row for each category and one for the validation data, followed by a line that explains the epochs.
pub fn render(manifest: &Manifest) -> String {
    let mut rows: Vec<_> = manifest.categories.iter().map(category_row).collect();
    if let Some(row) = validation_row(manifest) {
        rows.push(row);
    }
    let footer = match manifest.train_tokens {
        Some(tokens) => format!("Epochs are for a run of {} tokens.", text::with_thousands_separators(tokens)),
        None => "Epochs are for a run as long as the data; data.train_tokens gives another length.".to_owned(),
    };
    format!("{}\n{footer}", output::tabulate(HEADINGS, rows.into_iter()))
}

fn category_row(category: &Category) -> [String; 6] {
    [
        text::with_thousands_separators(category.prefixes as u64),
        text::with_thousands_separators(category.documents),
        text::with_thousands_separators(category.tokens),
        format!("{:.1}%", 100.0 * category.share),
        format!("{:.2}", category.epochs),
        category.category.as_deref().unwrap_or("(none)").replace('\n', " "),
    ]
}

fn validation_row(manifest: &Manifest) -> Option<[String; 6]> {
    let held_out: Vec<_> = manifest.prefixes.iter().filter(|prefix| prefix.split == Split::Valid).collect();
    if held_out.is_empty() {
        return None;
    }
    Some([
        text::with_thousands_separators(held_out.len() as u64),
        text::with_thousands_separators(held_out.iter().map(|prefix| prefix.documents).sum()),
        text::with_thousands_separators(held_out.iter().map(|prefix| prefix.tokens).sum()),
        String::new(),
        String::new(),
        "(validation)".to_owned(),
    ])
}
