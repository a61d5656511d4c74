//! Errors that have an exit status of their own. Every other error exits 1.

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    WrongState(String),
    #[error("{0}")]
    RunFailed(String),
}

pub fn exit_status(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        None => 1,
        Some(Refusal::Usage(_)) => 2,
        Some(Refusal::WrongState(_)) => 3,
        Some(Refusal::RunFailed(_)) => 4,
    }
}
