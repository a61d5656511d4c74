//! Converts between a failed read ([`Unknown`]) and the [`Flaw`] that it gives a checkpoint.

use crate::domain::health::Flaw;
use crate::sys::reading::Unknown;

impl From<Unknown> for Flaw {
    fn from(unknown: Unknown) -> Self {
        match unknown {
            Unknown { path, why, is_transient: true } => Self::Unknown { path, why },
            permanent => Self::Unreadable(permanent.to_string()),
        }
    }
}

/// The failed read behind a flaw, if that failure is transient.
pub fn failed_read(flaw: &Flaw) -> Option<Unknown> {
    let Flaw::Unknown { path, why } = flaw else { return None };
    Some(Unknown { path: path.clone(), why: why.clone(), is_transient: true })
}
