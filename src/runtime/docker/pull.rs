//! Pulls a missing image, with the credentials that `docker login` has stored.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use bollard::auth::DockerCredentials;
use bollard::query_parameters::CreateImageOptions;
use bytesize::ByteSize;
use docker_credential::DockerCredential;
use futures_util::TryStreamExt;

use super::engine::Engine;
use crate::progress_sink::ProgressSink;

/// The name under which `docker login` stores the credentials for Docker Hub.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";
/// How often a pull checks for a Ctrl-C.
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Pulls `image` unless the engine has it already. Returns a summary of the pull, if there was one.
pub fn ensure_image(engine: &Engine, image: &str, sink: &dyn ProgressSink) -> Result<Option<String>> {
    if engine.image(image)?.is_some() {
        return Ok(None);
    }
    sink.progress(&format!("pulling {image}"));
    // With neither a tag nor a digest, Docker would pull every tag.
    let names_a_version = image.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
    let tag = if names_a_version { None } else { Some("latest".to_owned()) };
    let options = CreateImageOptions { from_image: Some(image.to_owned()), tag, ..Default::default() };

    let mut progress = PullProgress::default();
    let pull = engine.api.create_image(Some(options), None, credentials(image)).try_for_each(|event| {
        let bytes = event.progress_detail.and_then(|detail| detail.current?.try_into().ok());
        if let (Some(layer), Some(status)) = (event.id, event.status) {
            progress.update(layer, &status, bytes);
            sink.progress(&format!("pulling {image}: {}", progress.summary()));
        }
        std::future::ready(Ok(()))
    });
    let mut pull = std::pin::pin!(pull);
    let result = loop {
        sink.check_cancelled()?;
        let waited = engine.tokio.block_on(async { tokio::time::timeout(CANCEL_POLL_INTERVAL, &mut pull).await });
        if let Ok(result) = waited {
            break result.map_err(|error| engine.explain(error));
        }
    };
    result.with_context(|| {
        format!(
            "the image {image} is not here and cannot be pulled \
             (check docker.image, run `docker login`, or `docker load` it)"
        )
    })?;
    Ok(Some(progress.summary()))
}

#[derive(Default)]
struct PullProgress {
    layers: HashMap<String, Layer>,
}

#[derive(Default)]
struct Layer {
    downloaded_bytes: u64,
    is_unpacked: bool,
}

impl PullProgress {
    fn update(&mut self, layer_id: String, status: &str, bytes: Option<u64>) {
        let entry = self.layers.entry(layer_id);
        match status {
            "Pulling fs layer" => {
                entry.or_default();
            }
            "Downloading" => entry.or_default().downloaded_bytes = bytes.unwrap_or(0),
            "Pull complete" | "Already exists" => entry.or_default().is_unpacked = true,
            _ => {}
        }
    }

    fn summary(&self) -> String {
        let downloaded = ByteSize(self.layers.values().map(|layer| layer.downloaded_bytes).sum());
        let ready = self.layers.values().filter(|layer| layer.is_unpacked).count();
        format!("{downloaded} downloaded, {ready} of {} layers ready", self.layers.len())
    }
}

/// The stored credentials for the registry that `image` comes from.
fn credentials(image: &str) -> Option<DockerCredentials> {
    let registry = registry_of(image);
    let base = DockerCredentials { serveraddress: Some(registry.to_owned()), ..Default::default() };
    Some(match docker_credential::get_credential(registry).ok()? {
        DockerCredential::IdentityToken(token) => DockerCredentials { identitytoken: Some(token), ..base },
        DockerCredential::UsernamePassword(name, password) => {
            DockerCredentials { username: Some(name), password: Some(password), ..base }
        }
    })
}

/// By Docker's rule, the first part of an image's name is a registry only if it looks like a host name.
fn registry_of(image: &str) -> &str {
    match image.split_once('/') {
        Some((host, _)) if host != "docker.io" && (host.contains(['.', ':']) || host == "localhost") => host,
        _ => DOCKER_HUB,
    }
}
