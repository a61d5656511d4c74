//! The owner record, which keeps a second attempt out of a checkpoint folder.

use super::*;
use crate::store::owner::{self, Owner};
use crate::sys::reading::{self, ReadError};

fn attempt(name: &str) -> Owner {
    Owner::new("host".to_owned(), "/run".into(), name.to_owned(), None)
}

#[test]
fn a_claim_can_be_repeated_by_its_own_attempt_alone() {
    let fixture = TestFolder::bridge(&[]);
    let claim = |name| owner::claim(&fixture.folder.state_dir, &attempt(name), |_| Ok(false));
    claim("1-a").unwrap();
    claim("1-a").unwrap();
    assert!(claim("2-a").unwrap_err().to_string().contains("which is active"));
    owner::release(&fixture.folder.state_dir, "2-a").unwrap();
    assert_eq!(owner::holder(&fixture.folder.state_dir).unwrap(), Some(attempt("1-a")));
}

#[test]
fn a_failure_to_check_whether_the_owner_is_running_is_transient() {
    let fixture = TestFolder::bridge(&[]);
    owner::claim(&fixture.folder.state_dir, &attempt("1-a"), |_| Ok(false)).unwrap();
    let stale = |_: &Owner| Err(ReadError::new("/run".as_ref(), &nix::errno::Errno::ESTALE.into()).into());
    assert!(reading::is_transient(&owner::claim(&fixture.folder.state_dir, &attempt("2-a"), stale).unwrap_err()));
}
