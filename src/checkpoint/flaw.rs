//! Converts between a failed read ([`ReadError`]) and the [`Flaw`] that it gives a checkpoint.

use crate::domain::health::Flaw;
use crate::sys::reading::ReadError;

impl From<ReadError> for Flaw {
    fn from(unknown: ReadError) -> Self {
        match unknown {
            ReadError { path, why, is_transient: true } => Self::Unknown { path, why },
            permanent => Self::Unreadable(permanent.to_string()),
        }
    }
}

/// The failed read behind a flaw, if that failure is transient.
pub fn transient_read_error(flaw: &Flaw) -> Option<ReadError> {
    let Flaw::Unknown { path, why } = flaw else { return None };
    Some(ReadError { path: path.clone(), why: why.clone(), is_transient: true })
}
