//! The signatures that ship, behind the user's own.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::{Condition, Finding, UNKNOWN};
use crate::config::{self, Span};

static SHIPPED: LazyLock<Shipped> =
    LazyLock::new(|| toml::from_str(include_str!("signatures.toml")).expect("the shipped signatures are valid"));

#[derive(Deserialize)]
struct Shipped {
    class: HashMap<String, Class>,
    signature: Vec<Signature>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Class {
    retry: bool,
    depends: Option<Condition>,
    pause: Option<Span>,
    remedy: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Signature {
    pub class: String,
    pub pattern: String,
    pub weight: Weight,
    pub in_warnings: bool,
    pub before_training: bool,
    /// Code that tidies up after one exception often raises another.
    pub not_in_cleanup: bool,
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
    Killed,
    Consequence,
    Hint,
}

pub fn with(own: &[config::Signature]) -> Vec<Signature> {
    let own = own.iter().cloned().map(|config::Signature { class, pattern, retry, remedy }| Signature {
        class,
        pattern,
        retry,
        remedy,
        weight: Weight::UsersOwn,
        in_warnings: true,
        ..Signature::default()
    });
    own.chain(SHIPPED.signature.iter().cloned()).collect()
}

/// With no evidence. A class of the user's own is like `unknown`.
pub fn of_class(name: &str) -> Finding {
    let class = SHIPPED.class.get(name).unwrap_or_else(|| &SHIPPED.class[UNKNOWN]);
    Finding {
        class: name.to_owned(),
        retry: class.retry,
        depends: class.depends,
        pause: class.pause.map(|pause| pause.0).unwrap_or_default(),
        remedy: class.remedy.clone(),
        ..Finding::default()
    }
}

impl Signature {
    pub fn finding(&self) -> Finding {
        let usual = of_class(&self.class);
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
    fn every_signature_has_a_class() {
        assert!(SHIPPED.signature.iter().all(|signature| SHIPPED.class.contains_key(&signature.class)));
    }
}
