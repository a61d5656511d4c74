//! The list of problems and warnings that the checks fill.

use anyhow::{Result, bail};

/// What the checks have found. Each entry is a message for the user, which says what is wrong and how to fix it.
#[derive(Clone, Default)]
pub struct Findings {
    /// Any one of these blocks the launch.
    pub problems: Vec<String>,
    /// These are shown, and the launch goes ahead.
    pub warnings: Vec<String>,
}

impl Findings {
    /// Adds an error, with its causes, as a problem.
    pub fn add_error(&mut self, error: &anyhow::Error) {
        self.problems.push(format!("{error:#}"));
    }

    /// Adds each error as a problem.
    pub fn add_errors(&mut self, errors: &[anyhow::Error]) {
        for error in errors {
            self.add_error(error);
        }
    }

    pub fn append(&mut self, other: Self) {
        self.problems.extend(other.problems);
        self.warnings.extend(other.warnings);
    }

    /// Fails with one error that lists every problem, if there are any. The warnings are dropped.
    pub fn into_result(self) -> Result<()> {
        match self.problems.as_slice() {
            [] => Ok(()),
            [problem] => bail!("{problem}"),
            problems => bail!("{} problems were found:\n- {}", problems.len(), problems.join("\n- ")),
        }
    }
}
