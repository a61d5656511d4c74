//! Runs work on short-lived threads: many items at once, or one item with a time limit.
//!
//! Each call builds a rayon pool of its own. The global pool would outlive the call, and the process may fork later.

use std::panic::Location;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use rayon::{ThreadBuilder, ThreadPoolBuilder};

/// Applies `work` to each item on up to `threads` threads, and returns the results in the order of the items.
///
/// Items are started in order. A thread calls `prepare` before its first item, and passes the result to `work`. A panic
/// is propagated. If the threads cannot be started, the calling thread does the work, so that a stop still reaches
/// every node from a host that is short of threads.
pub fn map<T: Sync, S, R: Send>(
    items: &[T],
    threads: usize,
    prepare: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, &T) -> R + Sync,
) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let results = Mutex::new(Vec::with_capacity(items.len()));
    on_each_thread(threads.max(1).min(items.len()), &|| {
        let mut state = None;
        let take_next = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < items.len());
        while let Some(index) = take_next() {
            let result = work(state.get_or_insert_with(&prepare), &items[index]);
            results.lock().unwrap_or_else(PoisonError::into_inner).push((index, result));
        }
    });
    let mut in_order: Vec<Option<R>> = items.iter().map(|_| None).collect();
    for (index, result) in results.into_inner().unwrap_or_else(PoisonError::into_inner) {
        in_order[index] = Some(result);
    }
    in_order.into_iter().flatten().collect()
}

/// Runs `work` once on each thread of a new pool. It is not generic, so that rayon's code is compiled only once.
fn on_each_thread(threads: usize, work: &(dyn Fn() + Sync)) {
    let pool = ThreadPoolBuilder::new().num_threads(threads);
    if threads > 0 && pool.build_scoped(ThreadBuilder::run, |pool| pool.broadcast(|_| work())).is_err() {
        work();
    }
}

/// Runs `work` on a new thread, and waits until that thread has ended and dropped its thread-local values.
pub fn on_a_new_thread<R: Send>(work: impl Fn() -> R + Sync) -> R {
    std::thread::scope(|scope| match std::thread::Builder::new().spawn_scoped(scope, &work) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(_) => work(),
    })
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
    fn items_that_block_run_at_once_and_come_back_in_order() {
        for count in [2, 7, 64].repeat(10) {
            let all_have_begun = std::sync::Barrier::new(count);
            let mut items: Vec<usize> = (0..count).collect();
            let results = each(&mut items, |item| {
                all_have_begun.wait();
                *item
            });
            assert_eq!(results, items);
        }
    }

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
