//! A Ray job whose entrypoint is the shim's tether. The cluster is the user's.

mod api;
mod environment;

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::scheduled::{Cluster, JobState, Scheduler};
use super::{Placement, Variables};
use crate::config::{self, Accelerator, Config};
use crate::domain::run::LaunchError;
use crate::shim::protocol;
use crate::store::Snapshot;
use crate::sys::text_file;
use crate::text;
use api::Api;

/// Actors die a moment after their driver. One that is still listed after this belongs to a node that is gone.
const ACTORS_DIE_WITHIN: Duration = Duration::from_secs(120);

pub struct Submission {
    placement: Placement,
    settings: config::RayConfig,
    ended: OnceCell<Instant>,
}

impl Submission {
    pub fn new(placement: Placement, settings: config::RayConfig) -> Self {
        Self { placement, settings, ended: OnceCell::new() }
    }

    fn api(&self) -> Result<Api> {
        Api::new(&self.placement.snapshot, &self.settings)
    }

    fn path(&self) -> String {
        format!("/api/jobs/{}", self.placement.name())
    }

    fn post(&self, env: Variables) -> Result<()> {
        let (api, folder) = (self.api()?, self.placement.folder());
        let (mut variables, mut runtime_env) = environment::read(&self.placement.snapshot.config, &self.settings)?;
        variables.extend(environment::unexpanded(env));
        runtime_env.insert("env_vars".to_owned(), json!(variables));
        let [program, path] = [&folder.file(protocol::PROGRAM), folder.path()].map(|path| path.display().to_string());
        let line = text::line_to_execute(&[program, "tether".to_owned(), path, self.placement.attempt_id.clone()]);
        let body = json!({ "entrypoint": format!("exec {line}"), "submission_id": self.placement.name(), "runtime_env": runtime_env });
        // No other attempt has this id, so a job that has it is this one, whatever became of the answer.
        api.post("/api/jobs/", &body)
            .map(drop)
            .or_else(|error| api.get(&self.path()).ok().flatten().map(drop).ok_or(error))
    }

    /// They do the saving, and are not below the shim.
    fn has_live_actors(&self, api: &Api, job: &Value) -> Result<bool> {
        let is_recent = |_: &&str| self.ended.get_or_init(Instant::now).elapsed() < ACTORS_DIE_WITHIN;
        let Some(id) = job["job_id"].as_str().filter(is_recent) else { return Ok(false) };
        let filter = |key: &str, value: &str| format!("&filter_keys={key}&filter_predicates=%3D&filter_values={value}");
        let actors =
            api.list(&format!("/api/v0/actors?detail=true{}{}", filter("job_id", id), filter("state", "ALIVE")))?;
        Ok(actors.iter().any(|actor| actor["is_detached"] != true))
    }
}

impl Scheduler for Submission {
    fn submit(&self, env: Variables) -> Result<(), LaunchError> {
        self.post(env).map_err(|error| LaunchError::of_a_runtime(error.is::<api::Unreachable>(), format!("{error:#}")))
    }

    fn state(&self) -> Result<JobState> {
        let api = self.api()?;
        let Some(job) = api.get(&self.path())? else { return Ok(JobState::Unknown) };
        Ok(match job["status"].as_str().context("Ray's answer has no status")? {
            status @ ("SUCCEEDED" | "FAILED" | "STOPPED") if !self.has_live_actors(&api, &job)? => {
                let why = api::last_words(job["message"].as_str().unwrap_or_default());
                let how = format!(
                    "Ray ended it as {status} ({why}); check ray.runtime_env, and that the head sees the run's folder"
                );
                JobState::Over { is_cancelled: status == "STOPPED", how }
            }
            _ => JobState::Active,
        })
    }

    fn cancel(&self) -> Result<()> {
        self.api()?.post(&format!("{}/stop", self.path()), &json!({})).map(drop)
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(90)
    }

    fn has_helpers(&self) -> bool {
        true
    }
}

impl Cluster for config::RayConfig {
    fn job(&self, first: Placement) -> Box<dyn Scheduler> {
        Box::new(Submission::new(first, self.clone()))
    }

    /// That the cluster is up, with the nodes that the config expects.
    fn check(&self, snapshot: &Snapshot) -> Result<()> {
        environment::read(&snapshot.config, self)?;
        let nodes = Api::new(snapshot, self)?.list("/api/v0/nodes?limit=10000")?;
        let alive: Vec<&Value> = nodes.iter().filter(|node| node["state"] == "ALIVE").collect();
        let fix = "run `ray start --address` on what is missing";
        if let Some(file) = &self.hostfile {
            let hosts = text_file::read(file).and_then(|text| config::read_hostfile(&text)).map_err(anyhow::Error::msg);
            let (hosts, _) = hosts.with_context(|| format!("cannot use ray.hostfile {}", file.display()))?;
            let is_up = |name: &&str| alive.iter().any(|node| node["node_ip"] == *name || node["node_name"] == *name);
            let missing: Vec<&str> = hosts.iter().map(|host| host.name.as_str()).filter(|name| !is_up(name)).collect();
            if !missing.is_empty() {
                bail!(
                    "Ray has no live node {}; {fix}, or write the hostfile with the addresses that Ray shows",
                    missing.join(", ")
                );
            }
        }
        let expected = self.nodes.unwrap_or(1);
        if alive.len() < expected as usize {
            bail!("Ray has {}, and ray.nodes is {expected}; {fix}", text::count(alive.len() as u64, "live node"));
        }
        Ok(())
    }

    fn variables(&self, config: &Config) -> Variables {
        environment::read(config, self).map(|(variables, _)| variables).unwrap_or_default()
    }

    fn describe(&self, config: &Config, argv: &[String], env: Variables) -> String {
        let (mut variables, mut runtime_env) = environment::read(config, self).unwrap_or_default();
        super::hide_secrets(&mut variables);
        variables.extend(environment::unexpanded(env));
        runtime_env.insert("env_vars".to_owned(), json!(variables));
        let [address, runtime_env] =
            [self.address.clone(), Value::from(runtime_env).to_string()].map(|word| text::shell_word(&word));
        format!(
            "ray job submit --address {address} --no-wait \\\n  --runtime-env-json {runtime_env} \\\n  -- {}",
            text::shell_line(argv)
        )
    }

    fn has_a_queue(&self) -> bool {
        false
    }

    fn minds(&self, accelerator: Accelerator) -> bool {
        accelerator == Accelerator::Nvidia
    }
}
