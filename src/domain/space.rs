//! Space on a file system, in bytes and in inodes.

/// An amount of space, free or used. A file system that does not count inodes has `u64::MAX` of them free.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Space {
    pub bytes: u64,
    pub inodes: u64,
}

impl Space {
    pub fn plus(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_add(other.bytes), inodes: self.inodes.saturating_add(other.inodes) }
    }

    /// An unlimited number of inodes stays unlimited.
    pub fn minus(self, other: Self) -> Self {
        let inodes = if self.inodes == u64::MAX { u64::MAX } else { self.inodes.saturating_sub(other.inodes) };
        Self { bytes: self.bytes.saturating_sub(other.bytes), inodes }
    }

    /// Whether `other` fits into this space.
    pub fn holds(self, other: Self) -> bool {
        self.bytes >= other.bytes && self.inodes >= other.inodes
    }
}
