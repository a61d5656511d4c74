//! Runs a piece of work with one of this process's settings temporarily changed.
#![allow(unsafe_code)]

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Runs `read_variable` with an environment variable set, for a library that takes a setting only from there. The
/// variable is removed afterwards, so no job inherits it. If the user has set the variable, this does nothing.
pub fn with_variable<T>(name: &str, value: &str, read_variable: impl FnOnce() -> T) {
    if std::env::var_os(name).is_none() {
        // SAFETY: std locks the environment for its own readers, and no thread of this program is in C code that
        // reads it: tokenizers are loaded before any worker starts.
        unsafe { std::env::set_var(name, value) };
        read_variable();
        // SAFETY: as above.
        unsafe { std::env::remove_var(name) };
    }
}

/// Runs `work` with the limit on open files raised to the hard limit.
pub fn with_many_open_files<T>(work: impl FnOnce() -> T) -> T {
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return work() };
    if setrlimit(Resource::RLIMIT_NOFILE, hard, hard).is_err() {
        return work();
    }
    let result = work();
    let _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
    result
}

/// Runs `work`, and returns `None` if it panics. The panic is not printed. Use this for a library that panics on
/// damaged input.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    thread_local!(static IS_EXPECTED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    static HOOK: std::sync::Once = std::sync::Once::new();
    HOOK.call_once(|| {
        let default_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !IS_EXPECTED.get() {
                default_hook(panic)
            }
        }));
    });
    let was_expected = IS_EXPECTED.replace(true);
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    IS_EXPECTED.set(was_expected);
    result.ok()
}
