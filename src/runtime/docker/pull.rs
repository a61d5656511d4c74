//! Pulls a missing image, with the login that `docker login` stored.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use bollard::auth::DockerCredentials;
use bollard::query_parameters::CreateImageOptions;
use docker_credential::DockerCredential;
use futures_util::TryStreamExt;

use super::Engine;
use crate::progress_sink::ProgressSink;

const DOCKER_HUB: &str = "https://index.docker.io/v1/";
/// How soon a Ctrl-C is noticed.
const GLANCE: Duration = Duration::from_millis(200);

/// Returns a summary if there was a pull.
pub fn ensure_image(engine: &Engine, image: &str, sink: &dyn ProgressSink) -> Result<Option<String>> {
    if engine.image(image)?.is_some() {
        return Ok(None);
    }
    sink.progress(&format!("pulling {image}"));
    // With no tag at all, Docker would pull every one.
    let names_a_version = image.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
    let options = CreateImageOptions {
        from_image: Some(image.to_owned()),
        tag: (!names_a_version).then(|| "latest".to_owned()),
        ..Default::default()
    };

    let mut layers = Layers::default();
    let pull = engine.api.create_image(Some(options), None, login(image)).try_for_each(|news| {
        let bytes = news.progress_detail.and_then(|detail| detail.current?.try_into().ok());
        if let Some((layer, status)) = news.id.zip(news.status) {
            layers.note(layer, &status, bytes);
            sink.progress(&format!("pulling {image}: {}", layers.summary()));
        }
        std::future::ready(Ok(()))
    });
    let mut pull = std::pin::pin!(pull);
    let pulled = loop {
        sink.check_cancelled()?;
        if let Ok(pulled) = engine.tokio.block_on(async { tokio::time::timeout(GLANCE, &mut pull).await }) {
            break pulled.map_err(|error| engine.explain(error));
        }
    };
    pulled.map(|()| Some(layers.summary())).with_context(|| {
        format!("the image {image} is not here and cannot be pulled (check docker.image, run `docker login`, or `docker load` it)")
    })
}

/// Bytes downloaded, and whether the layer is unpacked.
#[derive(Default)]
struct Layers(HashMap<String, (u64, bool)>);

impl Layers {
    fn note(&mut self, layer: String, status: &str, bytes: Option<u64>) {
        match status {
            "Pulling fs layer" => drop(self.0.entry(layer).or_default()),
            "Downloading" => self.0.entry(layer).or_default().0 = bytes.unwrap_or(0),
            "Pull complete" | "Already exists" => self.0.entry(layer).or_default().1 = true,
            _ => {}
        }
    }

    fn summary(&self) -> String {
        let downloaded = bytesize::ByteSize(self.0.values().map(|(bytes, _)| bytes).sum());
        format!(
            "{downloaded} downloaded, {} of {} layers ready",
            self.0.values().filter(|(_, ready)| *ready).count(),
            self.0.len()
        )
    }
}

fn login(image: &str) -> Option<DockerCredentials> {
    let is_host = |first: &&str| *first != "docker.io" && (first.contains(['.', ':']) || *first == "localhost");
    let registry = image.split_once('/').map(|(first, _)| first).filter(is_host).unwrap_or(DOCKER_HUB);
    let login = DockerCredentials { serveraddress: Some(registry.to_owned()), ..Default::default() };
    Some(match docker_credential::get_credential(registry).ok()? {
        DockerCredential::IdentityToken(token) => DockerCredentials { identitytoken: Some(token), ..login },
        DockerCredential::UsernamePassword(name, password) => {
            DockerCredentials { username: Some(name), password: Some(password), ..login }
        }
    })
}
