//! Tests the faulty file system itself, since the other tests rely on its behaviour.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use nix::errno::Errno;

use crate::harness::*;

fn errno<T>(result: std::io::Result<T>) -> Option<Errno> {
    result.err().map(|error| Errno::from_raw(error.raw_os_error().unwrap()))
}

#[test]
fn the_fuse_rig_fails_lies_and_hangs_as_it_is_told() {
    let project = Project::empty_on(Runtime::Process, OnMount::Everything, Habits::Plain);
    let (mount, file) = (project.mount(), project.path("file"));
    fs::write(&file, "text").unwrap();
    let mut old = File::options().append(true).open(&file).unwrap();

    mount.set(&["open once:EIO */file"]);
    assert_eq!([errno(fs::read(&file)), errno(fs::read(&file))], [Some(Errno::EIO), None]);
    assert_eq!(mount.fired(), 1);
    mount.set(&["meta EACCES * cat"]);
    assert!(fs::read(&file).is_ok() && !Command::new("cat").arg(&file).output().unwrap().status.success());
    mount.set(&["read zeros *", "readdir empty /run", "write stale *"]);
    assert_eq!((fs::read(&file).unwrap(), fs::read_dir(&project.dir).unwrap().count()), (vec![0; 4], 0));
    assert_eq!([errno(old.write(b"!")), errno(fs::write(&file, "new"))], [Some(Errno::ESTALE), None]);

    mount.set(&["all hang *"]);
    let (fired, mut command) = (mount.fired(), Command::new("cat"));
    command.arg(&file);
    let mut reader = Running::spawn(command);
    eventually("the reader to hang", || (mount.fired() > fired).then_some(()));
    assert!(reader.is_running());
    mount.heal();
    reader.finish().exits(0).says("new");

    mount.unmount();
    assert_eq!((fs::read_dir(&mount.point).unwrap().count(), errno(old.write(b"er"))), (0, None));
    mount.mount();
    assert_eq!(fs::read_to_string(&file).unwrap(), "newer");
}

#[test]
fn the_fuse_rig_has_the_habits_of_beegfs() {
    let project = Project::empty_on(Runtime::Process, OnMount::Everything, Habits::BeeGfs);
    let other_host = FaultyMount::new(&project.mount().disk, &project.root().join("other"), Habits::BeeGfs);
    project.write("folder/file", vec![1; 1 << 20]);
    let (file, moved) = (project.path("folder/file"), project.path("file"));

    let open = File::open(&file).unwrap();
    open.lock().unwrap();
    assert!(File::open(&file).unwrap().try_lock().is_err());
    File::open(other_host.point.join("run/folder/file")).unwrap().try_lock().unwrap();
    assert_eq!(errno(fs::rename(&file, &moved)), Some(Errno::EBUSY));
    drop(open);
    fs::rename(&file, &moved).unwrap();

    let cached_after = |code: &str| {
        let code = format!("import mmap; file = open('file', 'rb'); {code}");
        assert!(project.shell(PLAIN_PYTHON).args(["-c", &code]).status().unwrap().success());
        let mut fincore = project.shell("fincore");
        fincore.args(["--bytes", "--noheadings", "--output=RES", "file"]);
        Running::spawn(fincore).finish().exits(0).json()
    };
    assert_eq!(cached_after("file.read()"), 0);
    assert_eq!(cached_after("mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).read()"), 1 << 20);
    assert_eq!(cached_after("file.read(1)"), 0);
}

fn a_run_on_the_fuse_rig_stops_with_its_checkpoint(runtime: Runtime) {
    for part in [OnMount::Everything, OnMount::RuntimeDir, OnMount::Checkpoints] {
        let project = Project::scripted_on(runtime, part, Habits::BeeGfs, &[]);
        project.start_training();
        assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
        let on_the_mount = [".runtime", "ckpt"].map(|name| project.mount().disk.join("run").join(name).exists());
        assert_eq!(on_the_mount, [part != OnMount::Checkpoints, part != OnMount::RuntimeDir]);
        project.assert_nothing_left();
    }
}

on_each_runtime!(a_run_on_the_fuse_rig_stops_with_its_checkpoint);
