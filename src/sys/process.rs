//! Doing a piece of work with one of this process's settings changed.
#![allow(unsafe_code)]

/// For a library that takes a setting only from the environment. No job inherits it.
pub fn with_variable<T>(name: &str, value: &str, read_it: impl FnOnce() -> T) {
    if std::env::var_os(name).is_none() {
        // SAFETY: std locks the environment for its own readers, and no thread of this program is in C code that
        // reads it: tokenizers are loaded before any worker starts.
        unsafe { std::env::set_var(name, value) };
        read_it();
        // SAFETY: as above.
        unsafe { std::env::remove_var(name) };
    }
}

/// Runs `work` with as many open files as the system allows.
pub fn with_many_open_files<T>(work: impl FnOnce() -> T) -> T {
    use nix::sys::resource::Resource::RLIMIT_NOFILE;
    use nix::sys::resource::{getrlimit, setrlimit};
    let before = getrlimit(RLIMIT_NOFILE).ok().filter(|(_, hard)| setrlimit(RLIMIT_NOFILE, *hard, *hard).is_ok());
    let done = work();
    before.into_iter().for_each(|(soft, hard)| _ = setrlimit(RLIMIT_NOFILE, soft, hard));
    done
}

/// `None` if it panics, which then prints nothing. It is for a library that panics on damaged input.
pub fn without_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    thread_local!(static IS_EXPECTED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    static HOOK: std::sync::Once = std::sync::Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !IS_EXPECTED.get() {
                report(panic)
            }
        }));
    });
    let outer = IS_EXPECTED.replace(true);
    let done = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    IS_EXPECTED.set(outer);
    done.ok()
}
