//! Signatures: patterns for the messages that a failing job prints, each with the class that it indicates.
//!
//! The built-in signatures are in the TOML files of `signatures/`, whose keys are the fields of [`Signature`]. If
//! several apply to one line, the first counts, so their order matters. `classify` then chooses among the lines.

use std::sync::LazyLock;

use regex::bytes::{RegexSet, RegexSetBuilder};
use serde::Deserialize;

use super::traceback::Origin;
use super::{FailureClass, Finding, RetryCondition};
use crate::config;

const FILES: [&str; 6] = [
    include_str!("signatures/noise.toml"),
    include_str!("signatures/hardware.toml"),
    include_str!("signatures/resources.toml"),
    include_str!("signatures/job.toml"),
    include_str!("signatures/runtime.toml"),
    include_str!("signatures/general.toml"),
];
/// The bytes allowed for the regex engine's lazy DFA. With too few, it falls back to an engine that is a hundred times
/// slower.
const DFA_SIZE_LIMIT: usize = 32 << 20;

static BUILT_IN: LazyLock<BuiltIn> = LazyLock::new(|| {
    let parse = |file| toml::from_str::<SignatureFile>(file).expect("the shipped signatures are valid").signature;
    let signatures: Vec<Signature> = FILES.into_iter().flat_map(parse).collect();
    let patterns = RegexSetBuilder::new(signatures.iter().map(|signature| signature.any.join("|")))
        // A Unicode word boundary would take the search off its fast path.
        .unicode(false)
        .dfa_size_limit(DFA_SIZE_LIMIT)
        .build()
        .expect("the shipped patterns are valid");
    BuiltIn { signatures, patterns }
});

struct BuiltIn {
    signatures: Vec<Signature>,
    /// One pattern for each signature, in the same order.
    patterns: RegexSet,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SignatureFile {
    signature: Vec<Signature>,
}

/// One kind of log message, and what it means.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Signature {
    /// The class that the message indicates. The class `none` marks a line as harmless, whatever else it matches.
    pub class: FailureClass,
    /// Regular expressions, one of which must match. They are searched for anywhere in a line, since launchers add
    /// prefixes.
    any: Vec<String>,
    /// How strongly the message indicates the cause, compared with other lines.
    pub weight: Weight,
    /// The message counts in full even as a warning, because its program logs fatal errors at that level.
    pub in_warnings: bool,
    /// The signature applies only until training has begun.
    pub before_training: bool,
    /// The message counts only among the last lines of the log.
    pub at_the_end: bool,
    /// If another failure was logged earlier, the message is only a hint.
    pub only_if_first: bool,
    /// The signature applies only to an exception that was raised in this part of the trainer.
    pub within: Option<Origin>,
    /// The signature does not apply to an exception that was raised in this part of the trainer.
    pub not_within: Option<Origin>,
    /// Healthy jobs raise and catch this error too. It is ignored in clean-up code and on a line that says it was
    /// tolerated, and it is only a hint if a fatal exception follows it.
    pub is_often_caught: bool,
    /// This field and the next two override the policy of the class.
    retry: Option<bool>,
    depends: Option<RetryCondition>,
    remedy: Option<String>,
}

/// How strongly a line indicates the cause of a failure. The strongest comes first, so a *smaller* value wins. The
/// variants that serde skips are assigned by the code, and cannot be used in the TOML files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Weight {
    /// A `[[signature]]` from the user's config.
    #[serde(skip)]
    UsersOwn,
    /// A precise cause, such as a hardware fault, that often comes wrapped in other errors or brings them about.
    Specific,
    /// torchrun saw a rank killed before anything else failed.
    #[serde(skip)]
    KilledFirst,
    /// An ordinary cause, such as a full disk.
    #[default]
    Cause,
    /// A cause that another line may name more exactly.
    Broad,
    /// A process was killed, possibly because of an earlier failure.
    Killed,
    /// An error that usually follows from another, such as a lost connection to a peer.
    Consequence,
    /// A weak sign, which counts only if there is no real error.
    Hint,
    /// A cause that the job only warned about, or caught.
    #[serde(skip)]
    Warned,
    /// The line says that something failed, but not why.
    Wrapper,
}

/// The user's own signatures, followed by the built-in ones. A signature is identified by its index in that order.
pub struct Signatures {
    own: Vec<Signature>,
    own_patterns: regex::RegexSet,
}

impl Signatures {
    pub fn new(own: &[config::SignatureConfig]) -> Result<Self, regex::Error> {
        let own_patterns = regex::RegexSet::new(own.iter().map(|signature| &signature.pattern))?;
        Ok(Self { own: own.iter().map(Signature::from_config).collect(), own_patterns })
    }

    /// The indices of the signatures that match a line, in order.
    ///
    /// `plain` is `line` without its colour codes. The user's patterns may be written for either form.
    pub fn matching(&self, line: &str, plain: &str) -> Vec<usize> {
        let mut indices = Vec::new();
        // Most lines match nothing, and `is_match` finds that out much faster than `matches` does.
        if !self.own.is_empty()
            && let Some(text) = [line, plain].into_iter().find(|text| self.own_patterns.is_match(text))
        {
            indices.extend(self.own_patterns.matches(text));
        }
        if BUILT_IN.patterns.is_match(plain.as_bytes()) {
            indices.extend(BUILT_IN.patterns.matches(plain.as_bytes()).into_iter().map(|index| self.own.len() + index));
        }
        indices
    }
}

impl std::ops::Index<usize> for Signatures {
    type Output = Signature;

    fn index(&self, index: usize) -> &Signature {
        self.own.get(index).unwrap_or_else(|| &BUILT_IN.signatures[index - self.own.len()])
    }
}

impl Signature {
    fn from_config(config: &config::SignatureConfig) -> Self {
        Self {
            class: FailureClass::from(config.class.as_str()),
            retry: config.retry,
            remedy: config.remedy.clone(),
            weight: Weight::UsersOwn,
            in_warnings: true,
            ..Self::default()
        }
    }

    /// Whether this message can explain a failure when it was only a warning, or was caught. Warnings about imports and
    /// settings cannot, since healthy jobs print them all the time.
    pub fn may_explain_as_a_warning(&self) -> bool {
        !self.is_often_caught && self.class != FailureClass::ImportConfig && self.weight <= Weight::Consequence
    }

    /// The policy of this signature's class, with the signature's overrides. It has no evidence yet.
    pub fn finding(&self) -> Finding {
        let mut finding = if self.class.is_assigned_by_the_supervisor() {
            // A user's signature may happen to have the name of such a class, and must not inherit its advice.
            Finding { class: self.class.clone(), ..FailureClass::Unknown.finding() }
        } else {
            self.class.finding()
        };
        if let Some(retry) = self.retry {
            finding.retry = retry;
            finding.retry_condition = None;
        }
        if let Some(condition) = self.depends {
            finding.retry_condition = Some(condition);
        }
        if let Some(remedy) = &self.remedy {
            finding.remedy.clone_from(remedy);
        }
        finding.is_specific = self.weight <= Weight::Specific;
        finding
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_signature_has_a_class_and_matches_no_empty_line() {
        assert!(BUILT_IN.signatures.iter().all(|signature| !matches!(signature.class, FailureClass::Custom(_))));
        assert!(!BUILT_IN.patterns.is_match(b""));
    }
}
