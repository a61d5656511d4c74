//! Tests each way to install trainctl, outside the checkout.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::*;

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

/// The archive, the wheel and the Debian package that `scripts/release` builds.
static RELEASE: LazyLock<[String; 3]> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("packages");
    let output = as_from_a_shell(Command::new(format!("{SOURCE}/scripts/release"))).arg(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let paths: Vec<String> = String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned).collect();
    paths.try_into().unwrap()
});

/// Removes the variables that `cargo test` sets. They would rebuild crates, and choose PCRE2 for `cargo install`.
fn as_from_a_shell(mut command: Command) -> Command {
    let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR", "PCRE2_"];
    for (name, _) in std::env::vars().filter(|(name, _)| prefixes.iter().any(|prefix| name.starts_with(prefix))) {
        command.env_remove(name);
    }
    command
}

#[track_caller]
fn sh(project: &Project, script: &str) -> String {
    let mut command = as_from_a_shell(project.shell("bash"));
    command
        .args(["-euc", script])
        .env("SOURCE", SOURCE)
        .env("BUILDS", Path::new(env!("CARGO_TARGET_TMPDIR")).join("installs"));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Creates a git repository from the working tree, including uncommitted changes.
fn with_a_repository() -> Project {
    let project = Project::empty(Docker, "run");
    sh(
        &project,
        "mkdir source; (cd \"$SOURCE\"; git ls-files -zco --exclude-standard | tar -c --null -T - --ignore-failed-read) | tar -xmC source
         cd source; git init -q; git add -A; git -c user.name=test -c user.email=test@localhost commit -qm all",
    );
    project
}

/// Checks that `binary` needs no PCRE2, and that it runs the demo and stops and resumes real Bridge.
fn assert_works(project: &Project, binary: PathBuf) {
    let libraries = sh(project, &format!("ldd '{}'", binary.display()));
    assert!(libraries.contains("libc.so") && !libraries.contains("pcre"), "{libraries}");

    let mut demo = project.shell(&binary);
    demo.arg("demo").env("TMPDIR", &project.dir).env("PATH", demos_path());
    Running::spawn(demo).finish().exits(0).says("Verified checkpoint").says("finished at step 150");

    let in_docker = bridge(Docker, "run");
    std::os::unix::fs::symlink(binary, in_docker.root().join("trainctl")).unwrap();
    stop_and_resume(&in_docker, 0.0, false);
}

/// Checks that after `upgrade`, a SIGHUP makes the supervisor of a live run switch to the new `binary`.
fn assert_upgrades_under_a_live_run(project: &Project, binary: &str, upgrade: &str) {
    sh(project, &format!("{binary} start"));
    let before = project.until_step(3);
    let (supervisor, ranks) = (before["supervisor_pid"].as_u64().unwrap(), rank_pids(&before));
    let is_outdated =
        || fs::read_link(format!("/proc/{supervisor}/exe")).unwrap().to_string_lossy().ends_with("(deleted)");
    sh(project, upgrade);
    assert!(is_outdated());
    send(supervisor, Signal::SIGHUP);
    project.until_event("supervisor_started", 2);
    assert!(!is_outdated() && rank_pids(&project.until_step(project.trained() + 5)) == ranks);
    sh(project, &format!("{binary} graceful-stop"));
    assert_eq!(project.lines("launches"), ["0"]);
}

/// Both ways are in one test because they share their builds. Those are debug builds, which take less time.
#[test]
fn slow_docker_cargo_installs_from_a_git_url_and_from_a_crate_archive() {
    let project = with_a_repository();
    let install = "cargo install --quiet --locked --debug --target-dir \"$BUILDS\"";
    sh(&project, &format!("{install} --git \"file://$PWD/source\" --root from-git"));
    sh(
        &project,
        &format!(
            "(cd source; cargo package --quiet --locked --no-verify --target-dir ../packed); rm -rf source
             tar -xmf packed/package/*.crate; {install} --path trainctl-* --root from-crate; rm -r trainctl-*"
        ),
    );
    for root in ["from-git", "from-crate"] {
        assert_works(&project, project.dir.join(root).join("bin/trainctl"));
    }
}

#[test]
fn slow_docker_the_archive_unpacks_into_a_home_folder() {
    let project = Project::scripted(Process, &[]);
    let install = format!("mkdir -p .local; tar -xf '{}' --strip-components=1 -C .local", RELEASE[0]);
    sh(&project, &install);
    assert!(project.exists(".local/share/man/man1/trainctl-start.1.gz"));
    assert!(sh(&project, "python3 .local/share/trainctl/scripts/gpu-check --help").contains("--image"));
    assert_upgrades_under_a_live_run(&project, ".local/bin/trainctl", &install);
    assert_works(&project, project.dir.join(".local/bin/trainctl"));
}

#[test]
fn slow_docker_pip_installs_the_wheel() {
    let project = Project::scripted(Process, &[]);
    let install = format!("venv/bin/pip install --no-index --force-reinstall '{}'", RELEASE[1]);
    sh(&project, &format!("{} -m venv venv; {install}", python()));
    assert_upgrades_under_a_live_run(&project, "venv/bin/trainctl", &install);
    assert_works(&project, project.dir.join("venv/bin/trainctl"));
}

#[test]
fn slow_docker_uv_installs_the_wheel() {
    let project = Project::scripted(Process, &[]);
    let install = format!(
        "UV_TOOL_DIR=$PWD/tools UV_TOOL_BIN_DIR=$PWD/bin uv/bin/uv tool install --offline --no-cache --reinstall \
         --python {PLAIN_PYTHON} '{}'",
        RELEASE[1]
    );
    sh(&project, &format!("{} -m pip install -q --target uv uv==0.14.0; {install}", python()));
    assert_upgrades_under_a_live_run(&project, "bin/trainctl", &install);
    assert_works(&project, project.dir.join("bin/trainctl"));
}

#[test]
fn slow_as_root_on_glibc_2_28_the_release_runs_and_finds_names_in_ldap_and_dns() {
    let project = Project::empty(Process, "run");
    sh(&project, &format!("tar -xf '{}' --strip-components=1", RELEASE[0]));
    project.write_byte_tokenizer();
    project.write_rows("corpus/a.jsonl", &[("some text", "web")]);
    // The machine has no other program, so trainctl is the job too.
    project.configure(toml! {
        name = "old"
        readers = "ldap-team"
        job = { framework = "generic", command = ["trainctl", "--version"] }
        data = { sources = ["corpus"], tokenizer = "tokenizer" }
        alert = [{ kind = "webhook", url = "http://alerts.cluster.test:8080/" }]
    });
    let script = r#"
        cp -r "$dir"/{trainctl.toml,corpus,tokenizer} .
        python3 -u -m http.server --bind 127.0.0.1 8080 &
        until (exec 3</dev/tcp/127.0.0.1/8080) 2>/dev/null; do sleep 0.05; done
        trainctl prepare
        trainctl start --foreground
        trainctl events
        trainctl check --set readers=no-team || true
        trainctl test-alerts || true"#;
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let mut node = project.shell(format!("{SOURCE}/tests/rig/old-node"));
    node.arg(&project.dir).arg("bin/trainctl").arg(target.join("release-tools/compiler")).arg(script);
    let said = Running::spawn(node).finish().exits(0);
    // Python's server answers a POST with 501, which shows that the alert has reached it.
    let said = said.says("ldap-user started old").says("finished").says("no-team").says("\"POST / HTTP/1.1\" 501");
    assert!(!format!("{said:?}").contains("ldap-team"), "{said:?}");
}

#[test]
fn slow_docker_as_root_dpkg_installs_and_removes_the_package() {
    let project = Project::scripted(Docker, &[]);
    let package = &RELEASE[2];
    let dpkg = "dpkg --root=\"$PWD/host\" --log=/dev/null --force-depends --force-script-chrootless";
    let install = format!("mkdir -p host/var/lib/dpkg; {dpkg} --install {package}");
    sh(&project, &install);
    for file in ["man/man1/trainctl-graceful-stop.1.gz", "bash-completion/completions/trainctl", "trainctl/schema.json"]
    {
        assert!(project.exists(&format!("host/usr/share/{file}")), "{file}");
    }
    assert!(project.exists("host/etc/needrestart/conf.d/trainctl-package.conf"));
    let unit = project.dir.join("host/usr/lib/systemd/system/trainctl@.service");
    assert!(
        project.read(&format!("host{}", unit.read_link().unwrap().display())).contains("ExecStart=/usr/bin/trainctl ")
    );

    assert_upgrades_under_a_live_run(&project, "host/usr/bin/trainctl", &install);
    assert_works(&project, project.dir.join("host/usr/bin/trainctl"));
    sh(&project, &format!("{dpkg} --remove trainctl"));
    assert!(!unit.is_symlink() && !project.exists("host/usr/bin/trainctl"));
}
