//! Keeps a run on the image that it was started with, whatever its tag names later.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::endpoint::engine_for;
use super::engine::{Engine, Image};
use crate::config::Host;
use crate::store::Snapshot;
use crate::sys::parallel;

/// Stores in `snapshot` the id that `docker.image` has now on each host and spare. Returns warnings for the user.
pub fn pin_image(snapshot: &mut Snapshot) -> Vec<String> {
    let Some(settings) = snapshot.config.docker.as_ref().filter(|settings| settings.container.is_none()) else {
        return Vec::new();
    };
    let tag = &settings.image;
    let mut hosts: Vec<Option<&Host>> = settings.hosts_and_spares().map(Some).collect();
    if hosts.is_empty() {
        hosts.push(None);
    }
    let ids = parallel::each(&mut hosts, |host| {
        Some((key(*host).to_owned(), engine_for(snapshot, *host).ok()?.image(tag).ok()??.id))
    });
    let mut warnings = Vec::new();
    if ids.iter().all(Option::is_none) {
        warnings.push(format!("the id of {tag} cannot be read, so a restart runs whichever image has that name then"));
    }
    if ids.iter().flatten().map(|(_, id)| id).collect::<BTreeSet<_>>().len() > 1 {
        warnings
            .push(format!("{tag} has different ids on the hosts; pull it on all of them, or name it by its digest"));
    }
    snapshot.image_ids = ids.into_iter().flatten().collect();
    warnings
}

/// The id that the run is pinned to on `host`. A spare that did not answer at the start must have another host's image.
pub(super) fn pinned_id<'a>(snapshot: &'a Snapshot, host: Option<&Host>) -> Option<&'a String> {
    snapshot.image_ids.get(key(host)).or_else(|| snapshot.image_ids.values().next())
}

/// The image to run on `host`, with a warning if its tag has moved to another.
pub(super) fn image_to_run(
    engine: &Engine,
    snapshot: &Snapshot,
    tag: &str,
    host: Option<&Host>,
) -> Result<(Image, Option<String>)> {
    let tagged = engine.image(tag)?;
    let Some(id) = pinned_id(snapshot, host) else {
        return Ok((tagged.with_context(|| format!("the image {tag} is gone; `trainctl start` pulls it"))?, None));
    };
    let warning = match tagged {
        Some(image) if image.id == *id => return Ok((image, None)),
        Some(_) => Some(format!(
            "{tag} names another image now; the job keeps {id:.19}, which it was started with, until `trainctl restart`"
        )),
        None => None,
    };
    let image = engine.image(id)?.with_context(|| {
        format!(
            "the image {tag} is gone: Docker no longer has {id:.19}, which the run was started with; load it again, \
             or run `trainctl start` to use what has that name now"
        )
    })?;
    Ok((image, warning))
}

fn key(host: Option<&Host>) -> &str {
    host.map_or("", |host| &host.name)
}
