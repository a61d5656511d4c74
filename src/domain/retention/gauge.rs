//! When to believe that a network file system has lost its free room.
//!
//! It adds up the answers of its servers, so one that is away for a moment looks like a full disk.

use std::time::Duration;

use super::Outlook;
use crate::domain::space::Space;

/// How long a drop that the run's own saves do not explain has to last.
pub const DROP_IS_BELIEVED_AFTER: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct FreeSpaceFilter {
    /// The room that was free at the last believed answer, with what the checkpoints took then.
    for_checkpoints: Option<Space>,
    low_since: Option<Duration>,
}

impl FreeSpaceFilter {
    /// The free room to go by, if any, given that the file system says `free` while the checkpoints take `taken`.
    pub fn believe(
        &mut self,
        now: Duration,
        free: Space,
        taken: Space,
        outlook_with: impl Fn(Space) -> Outlook,
    ) -> Option<Space> {
        let expected = self.for_checkpoints.map(|room| room.minus(taken));
        let is_sudden = outlook_with(free) > expected.map_or(Outlook::Ample, &outlook_with);
        if is_sudden && now < *self.low_since.get_or_insert(now) + DROP_IS_BELIEVED_AFTER {
            return expected;
        }
        Some(self.accept(free, taken))
    }

    /// For an answer that needs no time to prove itself.
    pub fn accept(&mut self, free: Space, taken: Space) -> Space {
        *self = Self { for_checkpoints: Some(free.plus(taken)), low_since: None };
        free
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A save takes 10 bytes.
    fn believed(gauge: &mut FreeSpaceFilter, second: u64, free: u64, taken: u64) -> Option<u64> {
        let room = |bytes| Space { bytes, inodes: 0 };
        let outlook = |free: Space| match free.bytes {
            0..10 => Outlook::Full,
            10..20 => Outlook::OneSave,
            _ => Outlook::Ample,
        };
        gauge.believe(Duration::from_secs(second), room(free), room(taken), outlook).map(|room| room.bytes)
    }

    #[test]
    fn a_sudden_drop_is_believed_once_it_has_lasted_without_a_break() {
        let mut gauge = FreeSpaceFilter::default();
        let answers = [(0, 5), (5, 90), (10, 5), (35, 5), (36, 90), (41, 5), (70, 5), (71, 5), (72, 5)];
        let seen = answers.map(|(second, free)| believed(&mut gauge, second, free, 10));
        assert_eq!(seen[0], None);
        assert_eq!(seen[1..], [90, 90, 90, 90, 90, 90, 5, 5].map(Some));
    }

    #[test]
    fn what_the_runs_own_saves_take_is_believed_at_once() {
        let mut gauge = FreeSpaceFilter::default();
        let seen = [(25, 10), (15, 20), (5, 30)].map(|(free, taken)| believed(&mut gauge, 0, free, taken));
        assert_eq!(seen, [25, 15, 5].map(Some));
    }
}
