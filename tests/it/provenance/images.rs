//! Tests that an automatic restart keeps the image that the run was started with.

use super::*;

/// A tag of the test's own. Dropping it removes the tag and every image that it has named.
struct Tag {
    name: String,
    ids: Vec<String>,
}

impl Tag {
    /// Points the tag at a new image that has `VERSION` in its environment, and returns the image's id.
    fn build(&mut self, version: u32) -> String {
        let container = docker(&["create", &image(), "true"]);
        let id = docker(&["commit", "-c", &format!("ENV VERSION={version}"), &container, &self.name]);
        docker(&["rm", &container]);
        self.ids.push(id.clone());
        id
    }
}

impl Drop for Tag {
    fn drop(&mut self) {
        let _ = std::process::Command::new("docker").args(["rmi", "-f"]).args(&self.ids).output();
    }
}

#[test]
fn docker_restarts_keep_the_image_when_its_tag_moves_and_refuse_when_it_is_gone() {
    // The tag is declared first, so that the project's containers are removed before it.
    let mut tag = Tag { name: format!("trainctl-moving:{}", fastrand::u64(..)), ids: Vec::new() };
    let first = tag.build(1);
    let project = Project::scripted(Docker, &[]);
    project.wrap("echo $VERSION >>versions; $TORCHRUN $JOB \"$@\"").set(&format!("docker.image = '{}'", tag.name));
    project.restart_at_once().start_training();
    let second = tag.build(2);
    crash_into(&project, 2);
    project.ok("events").says("names another image now");
    let step = saved_step(&project, &project.ok("restart --json").json());
    project.until_attempt(3);
    assert_eq!(project.lines("versions"), ["1", "1", "2"]);
    assert_eq!([step, save(&project)].map(|step| show(&project, step)["image_id"].clone()), [first, second.clone()]);

    tag.build(3);
    // An image can be removed only between two attempts, so the supervisor is paused there.
    let supervisor = project.status()["supervisor_pid"].as_u64().unwrap();
    send(supervisor, Signal::SIGSTOP);
    project.write("crash-once", "");
    for container in project.containers() {
        docker(&["wait", &container]);
        docker(&["rm", &container]);
    }
    docker(&["rmi", &second]);
    send(supervisor, Signal::SIGCONT);
    project.until_state("failed");
    project.ok("events").says("Docker no longer has").says("run `trainctl start`");
    project.start_training();
    assert_eq!(project.lines("versions"), ["1", "1", "2", "3"]);
}
