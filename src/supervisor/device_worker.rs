//! The thread that asks the job's devices for their errors. A faulty GPU can keep its vendor's tool from answering.

use std::sync::atomic::AtomicBool;

use super::message::Inbox;
use super::worker::{Work, Worker};
use crate::domain::run::Event;
use crate::prelaunch::checks::devices::NodeDevices;
use crate::progress_sink::NoProgress;
use crate::store::{Snapshot, Store};

pub fn start(store: Store, inbox: Inbox) -> Worker<()> {
    Worker::spawn(move |queue| {
        let sink = &NoProgress(&AtomicBool::new(false));
        for Work { attempt, .. } in queue {
            let snapshot = Snapshot::load(&store, &attempt.spec.snapshot).ok();
            let problems =
                snapshot.and_then(|snapshot| NodeDevices { store: &store, snapshot: &snapshot, sink }.problems());
            inbox.send_event(Event::Devices(problems));
        }
    })
}
