//! A thread with a queue of work, as the event loop sees it.

use std::sync::mpsc::{self, Receiver, Sender};

use crate::domain::run::Attempt;

/// One item in a worker's queue.
pub struct Work<T> {
    /// The attempt to work on, as the state machine had it when it asked.
    pub attempt: Box<Attempt>,
    pub request: T,
}

/// A handle to a thread that carries out requests of type `T` in order. Dropping the handle closes the queue.
pub struct Worker<T>(Sender<Work<T>>);

impl<T: Send + 'static> Worker<T> {
    /// Starts a thread that runs `serve` with the receiving end of the queue.
    pub fn spawn(serve: impl FnOnce(Receiver<Work<T>>) + Send + 'static) -> Self {
        let (sender, queue) = mpsc::channel();
        std::thread::spawn(move || serve(queue));
        Self(sender)
    }

    /// Adds a request to the queue, and returns at once.
    pub fn submit(&self, attempt: Box<Attempt>, request: T) {
        let _ = self.0.send(Work { attempt, request });
    }
}
