//! Runs each attempt as one job on a Ray cluster that the user has started.
//!
//! The job's entrypoint is the shim's scheduler proxy. `api` is the client for Ray's REST API, and `runtime_env` builds
//! the environment that is submitted with the job.

mod api;
mod runtime_env;

use std::cell::OnceCell;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::{Cluster, ClusterJob, JobState};
use crate::config::{self, Accelerator, Config, RayConfig};
use crate::domain::run::LaunchError;
use crate::runtime::placement::Placement;
use crate::runtime::variables::{self, Variables};
use crate::shim::protocol;
use crate::store::Snapshot;
use crate::sys::text_file;
use crate::text;
use api::Api;
use runtime_env::RuntimeEnv;

/// Actors die a moment after their driver. One that is still listed after this long belongs to a node that is gone.
const ACTOR_EXIT_TIMEOUT: Duration = Duration::from_secs(120);
const FIX_FOR_MISSING_NODES: &str = "run `ray start --address` on the missing nodes";

struct RayJob {
    placement: Placement,
    settings: RayConfig,
    /// When Ray was first seen to report the driver's end.
    driver_ended: OnceCell<Instant>,
}

impl RayJob {
    fn api(&self) -> Result<Api> {
        Api::new(&self.placement.snapshot, &self.settings)
    }

    fn api_path(&self) -> String {
        format!("/api/jobs/{}", self.placement.job_name())
    }

    fn post_job(&self, env: Variables) -> Result<()> {
        let api = self.api()?;
        let runtime_env = RuntimeEnv::read(&self.placement.snapshot.config, &self.settings)?;
        let folder = self.placement.folder();
        let proxy = text::shell_line_exact(&[
            folder.file(protocol::PROGRAM).display().to_string(),
            "tether".to_owned(),
            folder.path().display().to_string(),
            self.placement.attempt_id.clone(),
        ]);
        let body = json!({
            "entrypoint": format!("exec {proxy}"),
            "submission_id": self.placement.job_name(),
            "runtime_env": runtime_env.into_json(env),
        });
        let Err(error) = api.post("/api/jobs/", &body) else { return Ok(()) };
        // Only the answer may have been lost. No other attempt has this id, so a job that has it is this one.
        match api.get(&self.api_path()) {
            Ok(Some(_)) => Ok(()),
            Ok(None) | Err(_) => Err(error),
        }
    }

    /// Whether any actor of a job whose driver has ended is still running. Actors write the checkpoints, and they are
    /// not the shim's descendants.
    fn has_running_actors(&self, api: &Api, job: &Value) -> Result<bool> {
        let Some(job_id) = job["job_id"].as_str() else { return Ok(false) };
        if self.driver_ended.get_or_init(Instant::now).elapsed() >= ACTOR_EXIT_TIMEOUT {
            return Ok(false);
        }
        let filter = |key: &str, value: &str| format!("&filter_keys={key}&filter_predicates=%3D&filter_values={value}");
        let actors =
            api.list(&format!("/api/v0/actors?detail=true{}{}", filter("job_id", job_id), filter("state", "ALIVE")))?;
        // A detached actor is meant to outlive its job.
        Ok(actors.iter().any(|actor| actor["is_detached"] != true))
    }
}

impl ClusterJob for RayJob {
    fn submit(&self, env: Variables) -> Result<(), LaunchError> {
        self.post_job(env)
            .map_err(|error| LaunchError::from_runtime(error.is::<api::Unreachable>(), format!("{error:#}")))
    }

    fn state(&self) -> Result<JobState> {
        let api = self.api()?;
        let Some(job) = api.get(&self.api_path())? else { return Ok(JobState::Unknown) };
        let status = job["status"].as_str().context("Ray's answer has no status")?;
        let driver_has_ended = matches!(status, "SUCCEEDED" | "FAILED" | "STOPPED");
        if !driver_has_ended || self.has_running_actors(&api, &job)? {
            return Ok(JobState::Active);
        }
        let why = api::summarize_error(job["message"].as_str().unwrap_or_default());
        let reason =
            format!("Ray ended it as {status} ({why}); check ray.runtime_env, and that the head sees the run's folder");
        Ok(JobState::Ended { is_cancelled: status == "STOPPED", reason })
    }

    fn cancel(&self) -> Result<()> {
        self.api()?.post(&format!("{}/stop", self.api_path()), &json!({}))?;
        Ok(())
    }

    fn start_wait(&self) -> Duration {
        Duration::from_secs(90)
    }

    fn has_outside_workers(&self) -> bool {
        true
    }
}

impl Cluster for RayConfig {
    fn job(&self, first_node: Placement) -> Box<dyn ClusterJob> {
        Box::new(RayJob { placement: first_node, settings: self.clone(), driver_ended: OnceCell::new() })
    }

    /// Checks that `ray.runtime_env` can be read, and that the cluster is up with the nodes that the config expects.
    fn check(&self, snapshot: &Snapshot) -> Result<()> {
        RuntimeEnv::read(&snapshot.config, self)?;
        let mut nodes = Api::new(snapshot, self)?.list("/api/v0/nodes?limit=10000")?;
        nodes.retain(|node| node["state"] == "ALIVE");
        if let Some(hostfile) = &self.hostfile {
            check_hostfile(hostfile, &nodes)?;
        }
        let expected = self.nodes.unwrap_or(1);
        if nodes.len() < expected as usize {
            let found = text::pluralize(nodes.len() as u64, "live node");
            bail!("Ray has {found}, and ray.nodes is {expected}; {FIX_FOR_MISSING_NODES}");
        }
        Ok(())
    }

    fn variables(&self, config: &Config) -> Variables {
        RuntimeEnv::read(config, self).unwrap_or_default().variables
    }

    fn describe(&self, config: &Config, argv: &[String], env: Variables) -> String {
        let mut runtime_env = RuntimeEnv::read(config, self).unwrap_or_default();
        variables::hide_secrets(&mut runtime_env.variables);
        let runtime_env = text::shell_word(&runtime_env.into_json(env).to_string());
        let address = text::shell_word(&self.address);
        format!(
            "ray job submit --address {address} --no-wait \\\n  --runtime-env-json {runtime_env} \\\n  -- {}",
            text::shell_line(argv)
        )
    }

    fn has_queue(&self) -> bool {
        false
    }

    fn manages(&self, accelerator: Accelerator) -> bool {
        accelerator == Accelerator::Nvidia
    }
}

/// Checks that every host in `hostfile` is among `live_nodes`, by address or by name.
fn check_hostfile(hostfile: &Path, live_nodes: &[Value]) -> Result<()> {
    let (hosts, _) = text_file::read(hostfile)
        .and_then(|text| config::parse_hostfile(&text))
        .map_err(anyhow::Error::msg)
        .with_context(|| format!("cannot use ray.hostfile {}", hostfile.display()))?;
    let is_up = |name: &str| live_nodes.iter().any(|node| node["node_ip"] == name || node["node_name"] == name);
    let missing: Vec<&str> = hosts.iter().map(|host| host.name.as_str()).filter(|name| !is_up(name)).collect();
    if !missing.is_empty() {
        bail!(
            "Ray has no live node {}; {FIX_FOR_MISSING_NODES}, or write the hostfile with the addresses that Ray shows",
            missing.join(", ")
        );
    }
    Ok(())
}
