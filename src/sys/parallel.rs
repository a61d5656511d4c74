//! Runs work on short-lived threads: many items at once, or one item with a time limit.
//!
//! These are plain scoped threads rather than a rayon pool. A rayon pool fails as a whole if one thread cannot start,
//! whereas a stop must still reach every node from a host that is short of threads. Rayon's iterators also do not
//! promise that items which block run at the same time, or that `prepare` runs only once on each thread.

use std::panic::Location;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

/// Applies `work` to each item on up to `threads` threads, and returns the results in the order of the items.
///
/// Each thread first calls `prepare`, and passes the result to `work` for every item that it takes. The threads have
/// ended when this returns, and a panic in one of them is propagated. If no thread can be started, the calling thread
/// does the work.
pub fn map<T: Sync, S, R: Send>(
    items: &[T],
    threads: usize,
    prepare: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, &T) -> R + Sync,
) -> Vec<R> {
    let next_index = AtomicUsize::new(0);
    let run_worker = || {
        let mut state = prepare();
        let mut results = Vec::new();
        loop {
            let index = next_index.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return results };
            results.push((index, work(&mut state, item)));
        }
    };
    let mut results: Vec<(usize, R)> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads.min(items.len()))
            .filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, run_worker).ok())
            .collect();
        if workers.is_empty() && !items.is_empty() {
            return run_worker();
        }
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Runs `work` on a new thread, and waits until that thread has ended and dropped its thread-local values.
pub fn on_a_new_thread<R: Send>(work: impl Fn() -> R + Sync) -> R {
    map(&[()], 1, || (), |(), ()| work()).remove(0)
}

/// Runs `work` on a new thread. Returns `None` if it takes longer than `timeout`, and leaves the thread running.
///
/// Until that thread finishes, further calls from the same call site return `None` at once. So a hung mount ties up one
/// thread for each call site, however often it is polled.
#[track_caller]
pub fn with_timeout<R: Send + 'static>(timeout: Duration, work: impl FnOnce() -> R + Send + 'static) -> Option<R> {
    static OVERDUE: Mutex<Vec<(&Location<'_>, JoinHandle<()>)>> = Mutex::new(Vec::new());
    let overdue = || OVERDUE.lock().unwrap_or_else(PoisonError::into_inner);
    let caller = Location::caller();
    overdue().retain(|(_, thread)| !thread.is_finished());
    if overdue().iter().any(|(call_site, _)| *call_site == caller) {
        return None;
    }

    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(work()))).ok()?;
    let result = receiver.recv_timeout(timeout).ok();
    if result.is_none() {
        overdue().push((caller, thread));
    }
    result
}

/// Applies `work` to up to 64 items at once, and returns the results in order. Use it for work that mostly waits, such
/// as a call to each of many hosts. A single item is handled on the calling thread.
pub fn each<T: Send, R: Send>(items: &mut [T], work: impl Fn(&mut T) -> R + Sync) -> Vec<R> {
    const MAX_THREADS: usize = 64;
    if let [item] = items {
        return vec![work(item)];
    }
    let items: Vec<Mutex<&mut T>> = items.iter_mut().map(Mutex::new).collect();
    map(&items, MAX_THREADS, || (), |(), item| work(&mut item.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// Returns the number of CPU cores that this process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_never_returns_is_started_once() {
        let (started, starts) = mpsc::channel();
        let mut holds = Vec::new();
        for _ in 0..5 {
            let (hold, held) = mpsc::channel::<()>();
            let started = started.clone();
            holds.push(hold);
            assert!(with_timeout(Duration::from_millis(1), move || (started.send(()), held.recv())).is_none());
        }
        drop((started, holds));
        assert_eq!(starts.iter().count(), 1);
    }
}
