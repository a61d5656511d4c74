//! Collects the rules that a config breaks, so that the user can fix them all in one go.

/// Error messages, in the order in which they were found.
#[derive(Default)]
pub struct Problems(Vec<String>);

impl Problems {
    pub fn add(&mut self, problem: impl Into<String>) {
        self.0.push(problem.into());
    }

    /// Adds `problem` unless the rule holds.
    pub fn require(&mut self, rule_holds: bool, problem: &str) {
        if !rule_holds {
            self.add(problem);
        }
    }

    /// Fails with every problem, one on each line.
    pub fn report_all(self) -> Result<(), String> {
        if self.0.is_empty() { Ok(()) } else { Err(self.0.join("\n")) }
    }

    /// Fails with the first problem only.
    pub fn report_first(self) -> Result<(), String> {
        match self.0.into_iter().next() {
            Some(problem) => Err(problem),
            None => Ok(()),
        }
    }
}
