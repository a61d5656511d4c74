//! Tests data preparation and the checks before a launch, using small files and the scripted trainer.

mod at_step;
mod check;
mod download;
mod filter;
mod formats;
mod hub_tokenizer;
mod indexed;
mod mixing;
mod prepare;
mod prewarm;
mod recipe;
mod selection;
mod steps;
mod tokenize;

use crate::harness::Runtime::Process;
use crate::harness::*;

const TOKENIZE: &str = "data tokenize --tokenizer-model tokenizer --append-eod";

/// Creates a short job that is passed its data blend. It has two training files in two categories, and a validation
/// file.
fn with_data(runtime: Runtime) -> Project {
    let project = Project::scripted(runtime, &["--steps=3", "--tag={{data.blend_per_split}}"]);
    project.write_byte_tokenizer();
    project.write_rows("corpus/a.jsonl", &[("web one", "web"), ("code", "code"), ("web two", "web")]);
    project.write_rows("corpus/b.jsonl", &[("web 3", "web")]);
    project.write_rows("heldout.jsonl", &[("held", "web"), ("out", "code")]);
    project.set(
        "[data]\nsources = ['corpus']\nvalidation = ['heldout.jsonl']\ntokenizer = 'tokenizer'\n\
         category_column = 'category'\nmix = { web = 75, code = 25 }",
    );
    project
}

fn with_tokenizer() -> Project {
    let project = Project::empty(Process, "数据 [1]");
    project.write_byte_tokenizer();
    project
}

/// Writes the indexed dataset `NAME_text_document`, as if another tool had made it.
fn index(project: &Project, name: &str, texts: &[&str]) {
    project.write_rows("rows.jsonl", &texts.iter().map(|text| (*text, "")).collect::<Vec<_>>());
    project.ok(&format!("{TOKENIZE} --input rows.jsonl --output-prefix {name}"));
    project.remove("rows.jsonl");
}
