//! The messages that the supervisor's other threads send to the event loop.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use super::delivery::Recipients;
use crate::domain::run::{Event, JobReport, Request};
use crate::runtime::Variables;
use crate::store::{LogCursor, Snapshot};

/// One input of the event loop.
pub enum Message {
    /// An event that goes to the state machine as it is.
    Event(Event),
    /// A command's request, and the connection on which the command waits for the reply.
    Request(Box<Request>, UnixStream),
    /// The job worker has opened an attempt's job. If the job was launched earlier, the variables are the values of
    /// `job.pass_env` that it runs with.
    JobOpened(JobLocation, Variables),
    /// The config that is in force from now on has been loaded.
    Configured(Arc<Snapshot>, Box<Recipients>),
    /// The result of polling the job, and how far its logs have now been read.
    Observed(Box<(JobReport, LogCursor)>),
    /// The supervisor has received the signal with this number.
    Signal(i32),
    /// The supervisor has received SIGTERM while its host is shutting down.
    HostShutdown,
    /// The checksums and the pruning that follow a run's last attempt are done.
    FinalMaintenanceDone,
}

/// Where an operator finds an attempt's job and its files.
#[derive(Clone, Debug, Default)]
pub struct JobLocation {
    pub config: PathBuf,
    pub container: Option<String>,
    pub checkpoints: Option<PathBuf>,
    /// The first node's log. It is `None` until a job has been opened.
    pub log: Option<PathBuf>,
    /// The job runs on other hosts than the supervisor's.
    pub is_remote: bool,
}

/// The sending end of the event loop's queue. Sending never blocks, and does nothing once the loop has ended.
#[derive(Clone)]
pub struct Inbox(Sender<Message>);

impl Inbox {
    /// Returns the inbox, and the end from which the event loop reads.
    pub fn new() -> (Self, Receiver<Message>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), receiver)
    }

    pub fn send(&self, message: Message) {
        self.try_send(message);
    }

    /// Sends the message, and returns false if the event loop has ended.
    pub fn try_send(&self, message: Message) -> bool {
        self.0.send(message).is_ok()
    }

    pub fn send_event(&self, event: Event) {
        self.send(Message::Event(event));
    }

    /// Reports a problem that the operator should know of. The state machine records it as a warning.
    pub fn warn(&self, message: String) {
        self.send_event(Event::Warning(message));
    }
}
