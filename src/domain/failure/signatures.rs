//! What a dying job prints. `docs/guides/recovery.md` says how a winner is chosen.
//!
//! The files in `signatures/` list those that ship. Of those that fit one line, the first counts.

use std::sync::LazyLock;

use regex::bytes::{RegexSet, RegexSetBuilder};
use serde::Deserialize;

use super::traceback::Place;
use super::{Condition, FailureClass, Finding};
use crate::config;

const FILES: [&str; 6] = [
    include_str!("signatures/noise.toml"),
    include_str!("signatures/hardware.toml"),
    include_str!("signatures/resources.toml"),
    include_str!("signatures/job.toml"),
    include_str!("signatures/runtime.toml"),
    include_str!("signatures/general.toml"),
];
/// Room for the states of the search. With too little it falls back on an engine that is a hundred times slower.
const SEARCH_CACHE: usize = 32 << 20;

static SHIPPED: LazyLock<(Vec<Signature>, RegexSet)> = LazyLock::new(|| {
    let read = |file| toml::from_str::<File>(file).expect("the shipped signatures are valid").signature;
    let signatures: Vec<Signature> = FILES.into_iter().flat_map(read).collect();
    let mut patterns = RegexSetBuilder::new(signatures.iter().map(|signature| signature.any.join("|")));
    // In ASCII, a word boundary keeps the search on its fast path.
    let patterns = patterns.unicode(false).dfa_size_limit(SEARCH_CACHE).build();
    (signatures, patterns.expect("the shipped patterns are valid"))
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    signature: Vec<Signature>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Signature {
    /// A line of the class `none` is harmless, whatever else it matches.
    pub class: FailureClass,
    /// Regular expressions, each searched for anywhere in a line, since launchers add prefixes.
    any: Vec<String>,
    pub weight: Weight,
    /// Its program logs it as a warning, though it is fatal.
    pub in_warnings: bool,
    pub before_training: bool,
    /// It counts only among the last lines of a log.
    pub at_the_end: bool,
    /// It is a cause only if nothing had failed before it.
    pub only_if_first: bool,
    /// Where the exception must have been raised.
    pub within: Option<Place>,
    pub not_within: Option<Place>,
    /// Code that tries an import, or tidies up after another exception, raises it all the time.
    pub is_often_caught: bool,
    retry: Option<bool>,
    depends: Option<Condition>,
    remedy: Option<String>,
}

/// Strongest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Weight {
    #[serde(skip)]
    UsersOwn,
    /// It comes wrapped in other errors, or brings them about.
    Specific,
    /// torchrun saw a rank killed before anything else failed.
    #[serde(skip)]
    KilledFirst,
    #[default]
    Cause,
    /// A cause that another line may name more exactly.
    Broad,
    Killed,
    Consequence,
    Hint,
    /// A cause that the job only warned of, or caught.
    #[serde(skip)]
    Warned,
    /// It says that something failed, and not why.
    Wrapper,
}

/// The user's own signatures, and behind them those that ship.
pub struct Signatures {
    own: Vec<Signature>,
    own_patterns: regex::RegexSet,
}

impl Signatures {
    pub fn with(own: &[config::SignatureConfig]) -> Result<Self, regex::Error> {
        let own_patterns = regex::RegexSet::new(own.iter().map(|signature| &signature.pattern))?;
        let own = own.iter().cloned().map(|config::SignatureConfig { class, retry, remedy, .. }| Signature {
            class: FailureClass::from(class.as_str()),
            retry,
            remedy,
            weight: Weight::UsersOwn,
            in_warnings: true,
            ..Signature::default()
        });
        Ok(Self { own: own.collect(), own_patterns })
    }

    /// The indices of those that match, in order. `plain` is the line without its colours.
    pub fn matching(&self, line: &str, plain: &str) -> Vec<usize> {
        let mut indices = Vec::new();
        let fits = |text: &&str| !self.own.is_empty() && self.own_patterns.is_match(text);
        if let Some(text) = [line, plain].into_iter().find(fits) {
            indices.extend(self.own_patterns.matches(text));
        }
        if SHIPPED.1.is_match(plain.as_bytes()) {
            indices.extend(SHIPPED.1.matches(plain.as_bytes()).into_iter().map(|index| self.own.len() + index));
        }
        indices
    }
}

impl std::ops::Index<usize> for Signatures {
    type Output = Signature;

    fn index(&self, index: usize) -> &Signature {
        self.own.get(index).unwrap_or_else(|| &SHIPPED.0[index - self.own.len()])
    }
}

impl Signature {
    /// Healthy jobs warn of imports and settings all the time.
    pub fn may_explain_as_a_warning(&self) -> bool {
        !self.is_often_caught && self.class != FailureClass::ImportConfig && self.weight <= Weight::Consequence
    }

    pub fn finding(&self) -> Finding {
        // A user's signature may happen to have the name of such a class, and must not inherit its advice.
        let usual = match self.class.is_assigned_by_the_supervisor() {
            true => Finding { class: self.class.clone(), ..FailureClass::Unknown.finding() },
            false => self.class.finding(),
        };
        Finding {
            retry: self.retry.unwrap_or(usual.retry),
            depends: self.depends.or(usual.depends.filter(|_| self.retry.is_none())),
            remedy: self.remedy.clone().unwrap_or(usual.remedy),
            is_specific: self.weight <= Weight::Specific,
            ..usual
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_signature_has_a_class_and_matches_no_empty_line() {
        assert!(SHIPPED.0.iter().all(|signature| !matches!(signature.class, FailureClass::Custom(_))));
        assert!(!SHIPPED.1.is_match(b""));
    }
}
