//! Filters out brief drops in the free space that a network file system reports.
//!
//! Such a file system adds up the free space of its servers, so a server that is unavailable for a moment can make the
//! disk look full.

use std::time::Duration;

use super::Outlook;
use crate::domain::space::Space;

/// How long a drop must last before it is accepted, unless the run's own saves explain it.
pub const CONFIRM_DROP_AFTER: Duration = Duration::from_secs(30);

/// Remembers the last accepted reading of free space, and since when the readings have been worse.
#[derive(Debug, Default)]
pub struct FreeSpaceFilter {
    /// The free space plus the space that the checkpoints took, at the last accepted reading.
    for_checkpoints: Option<Space>,
    low_since: Option<Duration>,
}

impl FreeSpaceFilter {
    /// The free space to go by, when the file system reports `free` and the checkpoints take `taken`.
    ///
    /// While a drop is unconfirmed, this is the free space that the last accepted reading implies, or `None` if there
    /// was no such reading. Only a drop that makes `outlook_with` worse has to be confirmed.
    pub fn filter(
        &mut self,
        now: Duration,
        free: Space,
        taken: Space,
        outlook_with: impl Fn(Space) -> Outlook,
    ) -> Option<Space> {
        let expected = self.for_checkpoints.map(|space| space.minus(taken));
        if outlook_with(free) > expected.map_or(Outlook::Ample, &outlook_with) {
            let low_since = *self.low_since.get_or_insert(now);
            if now < low_since + CONFIRM_DROP_AFTER {
                return expected;
            }
        }
        Some(self.accept(free, taken))
    }

    /// Accepts a reading at once, for a caller that has confirmed it or does not need to.
    pub fn accept(&mut self, free: Space, taken: Space) -> Space {
        *self = Self { for_checkpoints: Some(free.plus(taken)), low_since: None };
        free
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The free bytes that the filter accepts, where a save takes 10 bytes.
    fn believed(filter: &mut FreeSpaceFilter, second: u64, free: u64, taken: u64) -> Option<u64> {
        let space = |bytes| Space { bytes, inodes: 0 };
        let outlook = |free: Space| match free.bytes {
            0..10 => Outlook::Full,
            10..20 => Outlook::OneSave,
            _ => Outlook::Ample,
        };
        filter.filter(Duration::from_secs(second), space(free), space(taken), outlook).map(|space| space.bytes)
    }

    #[test]
    fn a_sudden_drop_is_believed_once_it_has_lasted_without_a_break() {
        let mut filter = FreeSpaceFilter::default();
        let answers = [(0, 5), (5, 90), (10, 5), (35, 5), (36, 90), (41, 5), (70, 5), (71, 5), (72, 5)];
        let seen = answers.map(|(second, free)| believed(&mut filter, second, free, 10));
        assert_eq!(seen[0], None);
        assert_eq!(seen[1..], [90, 90, 90, 90, 90, 90, 5, 5].map(Some));
    }

    #[test]
    fn what_the_runs_own_saves_take_is_believed_at_once() {
        let mut filter = FreeSpaceFilter::default();
        let seen = [(25, 10), (15, 20), (5, 30)].map(|(free, taken)| believed(&mut filter, 0, free, taken));
        assert_eq!(seen, [25, 15, 5].map(Some));
    }
}
