//! Limits how often Docker or a scheduler is asked the same question.

use std::time::{Duration, Instant};

/// The most recent result of a slow query.
pub struct Cached<T>(Option<Entry<T>>);

struct Entry<T> {
    value: T,
    received: Instant,
    query_time: Duration,
}

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Clone> Cached<T> {
    /// Returns the cached result if it is younger than `max_age`, and otherwise runs `query`.
    ///
    /// A result is also kept for at least as long as its query took. So a host that is unavailable, where each query
    /// runs into a timeout, blocks the caller for at most half of the time.
    pub fn get(&mut self, max_age: Duration, query: impl FnOnce() -> T) -> T {
        self.0.take_if(|entry| entry.received.elapsed() >= max_age.max(entry.query_time));
        let entry = self.0.get_or_insert_with(|| {
            let began = Instant::now();
            let value = query();
            Entry { value, received: Instant::now(), query_time: began.elapsed() }
        });
        entry.value.clone()
    }

    /// The most recent result, however old it is.
    pub fn last(&self) -> Option<&T> {
        self.0.as_ref().map(|entry| &entry.value)
    }

    pub fn clear(&mut self) {
        self.0 = None;
    }
}
